extends: _dense.yaml
description: A prefiller or a decoder is lost under load. The other must go on, and free its blocks.
roles: {prefill: {}, decode: {}}
matrix:
  fault: [{kill: prefill, restart: true}, {kill: decode}, {freeze: prefill}]
