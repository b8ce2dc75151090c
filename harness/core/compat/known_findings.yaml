# Flaws that vLLM shows on a normal stop. They are reported by name, and fail a case only under
# --strict. An entry covers what its cause in vLLM's source can do, and no more: `hits` names the
# processes (see judge/known.py), and `versions` the releases, which `python -m ci.check_versions`
# compares with the source. A range stays open while the newest checked release has the cause.

# PyNcclCommunicator.destroy calls ncclCommDestroy, which waits for the graphs that captured the
# communicator, and the worker still holds them. From 0.22 it gives up after 5 s for each
# communicator. From 0.35 the worker frees its model, and with it the last graphs, before that.
# TP has the same cause. The name stays, since users' scripts may look for it.
- name: worker-killed-after-graphs-with-ep
  kind: forced-kill
  message: 'did not stop by itself|^\[shutdown\] |resorting to SIGKILL'
  hits: workers-with-nccl-in-graphs
  versions: ">=0.19,<0.35"
  reason: A worker waits to destroy NCCL communicators that its CUDA graphs still hold, and vLLM kills it.

# The thread that watches the parent marks the worker as stopping, after which it ignores SIGTERM,
# but cannot wake it: MessageQueue.shutdown reaches only readers on the engine's own node.
- name: follower-killed-after-head
  kind: forced-kill
  message: 'did not stop by itself|^\[shutdown\] |resorting to SIGKILL'
  hits: workers-without-an-engine
  versions: ">=0.18"
  reason: A worker on a node without an engine never leaves its loop, and that node kills it.

# The server stops its engine client in a thread, so the event loop can run the output task between
# the client's end and the task's own cancellation. From 0.35 the task knows that it was a stop.
- name: engine-dead-error-on-stop
  kind: peer-lost
  message: '^vllm\.v1\.engine\.exceptions\.EngineDeadError: '
  hits: output-task
  versions: ">=0.18,<0.35"
  reason: In some runs the API server's output task sees the engine that it stopped as one that died.

# vLLM calls ray.kill, or leaves its actors to the end of the job. Either way they exit with 1.
- name: ray-actor-exits-with-1
  kind: process-died
  message: '^\S+ exited with code 1$'
  hits: ray-actors
  versions: ">=0.6"
  reason: vLLM has Ray end its actors, which exit with 1 without a teardown of their own.

# CoreEngineActorManager.shutdown asks no engine or worker to stop. It kills the engines' actors and
# removes their placement groups, on which Ray sends SIGKILL to whatever is still in them.
- name: ray-kills-actors-of-dp-engines
  kind: forced-kill
  message: '^\S+ did not stop by itself, and got SIGKILL$'
  hits: actors-of-the-dp-backend
  versions: ">=0.9.1"
  reason: With Ray as its DP back end, vLLM has Ray kill the engines and workers without asking them to stop.

# Only ShmRingBuffer.__del__ unlinks a message queue, and ray.kill ends an actor without running
# it. Ray first kills the actor's children, so Python's resource tracker cannot step in either.
- name: ray-actor-leaves-its-queue
  kind: resource-leak
  message: '^/dev/shm/psm_\w+ was left behind \(\d+ bytes\)$'
  hits: files-of-killed-ray-actors
  versions: ">=0.6"
  reason: vLLM has Ray kill its actors, whose message queues then stay in /dev/shm.
