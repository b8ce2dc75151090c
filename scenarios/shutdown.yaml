extends: _dense.yaml
description: Every way to ask two ranks to stop.
parallel: {tp: 2}
matrix:
  shutdown.when: [idle, load, startup]
  shutdown.signal: [SIGTERM, SIGINT]
  shutdown.to: [server, group]
variants:
  restart:
    description: A second start, on the same devices and port.
    shutdown: {when: load, signal: SIGTERM, to: server, restart: true}
