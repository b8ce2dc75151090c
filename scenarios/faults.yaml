extends: _moe.yaml
description: A rank dies or freezes under load. Requests must fail, and every process must end.
matrix:
  parallel: [{tp: 2}, {dp: 2}]
  fault: [{kill: 1}]
variants:
  freeze1:
    fault: {freeze: 1}
    known_failure:
      device: cpu
      versions: "==0.19.1"
      kind: resource-leak
      message: rank\d outlived its server
      reason: The API server ends its engine before that has killed the workers that are stuck.
