extends: _dense.yaml
description: Every way to ask two ranks to stop.
parallel: {tp: 2}
matrix:
  shutdown.when: [idle, load, startup]
  shutdown.signal: [SIGTERM, SIGINT]
  shutdown.to: [server, group]
  exclude: [{shutdown.when: startup, shutdown.signal: SIGTERM}]
variants:
  startup_sigterm:
    shutdown: {when: startup, signal: SIGTERM}
    known_failure:
      device: cpu
      versions: "==0.19.1"
      kind: hang
      message: was still running
      reason: The API server loses a SIGTERM that comes while it waits for its engine.
  restart:
    description: A second start, on the same devices and port.
    shutdown: {when: load, signal: SIGTERM, to: server, restart: true}
