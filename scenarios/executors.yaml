extends: _dense.yaml
description: Workers as child processes, and as Ray's actors.
matrix:
  parallel: [{tp: 2}, {pp: 2}]
  args.distributed-executor-backend: [mp, ray]
