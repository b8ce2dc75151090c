extends: _moe.yaml
description: A rank dies or freezes under load. Requests must fail, and every process must end.
matrix:
  parallel: [{tp: 2}, {dp: 2}]
  fault: [{kill: 1}, {freeze: 1}]
