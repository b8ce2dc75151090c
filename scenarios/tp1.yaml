extends: _dense.yaml
description: One rank. If this fails, parallelism is not the cause.
mode: [eager, graph]
tags: [smoke, nightly]
