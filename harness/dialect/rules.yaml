# What an error in vLLM's output means. The first rule that matches decides.
#
#   scope: line       tried on every line
#          exception  tried on the closing lines of a Python traceback (the default)
#   role:  cause        a failure in its own right (the default)
#          consequence  follows from another failure; fails a case by itself if there is none
#          harmless     never a finding
#   fatal:   the server cannot recover, so the run stops waiting
#   machine: this machine is at fault, so the outcome is `error`
#
# A test runs every example. A traceback that no rule knows is a `python-exception`.

- name: request-dump
  scope: line
  role: harmless
  pattern: '^(?:Received request|Generated response|Request \S+ details:|non-default args:|args: Namespace|Initializing an? \S* ?LLM engine|Dumping (?:input data|scheduler))'
  reason: Prompts, generated text and settings can hold any words.
  examples: ["Received request cmpl-1: prompt: 'why an illegal memory access was encountered'"]

- name: illegal-access
  scope: line
  kind: illegal-memory-access
  fatal: true
  pattern: '(?i:illegal memory access was encountered)|(?<!Search for `)\b(?:cuda|hip)ErrorIllegalAddress|CUDA_ERROR_ILLEGAL_ADDRESS|(?:CUDA|[Cc]uda|HIP) (?:[Ee]rror|failure)(?: code)?[ :=(]+700\b'
  reason: CUDA's own words, which torch, NCCL, Triton and vLLM's kernels all pass on.
  examples:
    - "torch.AcceleratorError: CUDA error: an illegal memory access was encountered"
    - "[PG ID 2 Rank 1] Process group watchdog thread terminated with exception: CUDA error: an illegal memory access was encountered"
    - "RuntimeError: Triton Error [CUDA]: an illegal memory access was encountered"
    - "Failed: Cuda error /src/csrc/custom_all_reduce.cuh:455 'an illegal memory access was encountered'"
    - "node:12:34 [1] init.cc:99 NCCL WARN Cuda failure 'an illegal memory access was encountered'"
    - "RuntimeError: HIP error: an illegal memory access was encountered"
    - "RuntimeError: CUDA driver error (handle.hpp:80): 700 (CUDA_ERROR_ILLEGAL_ADDRESS)"
    - "kernel launch failed with cudaErrorIllegalAddress"
    - "CUDA error 700 at moe_align.cu:52"

- name: illegal-access-core-dump
  scope: line
  kind: illegal-memory-access
  fatal: true
  pattern: 'Detected an exception of type CUDBG_EXCEPTION_\w*(?:ILLEGAL_ADDRESS|OUT_OF_RANGE_ADDRESS|INVALID_ADDRESS_SPACE|MMU_FAULT)'
  reason: With core dumps on, the driver aborts the process before anyone prints CUDA's words.
  examples: ["[10:00:00.000001] coredump: Detected an exception of type CUDBG_EXCEPTION_WARP_ILLEGAL_ADDRESS (14)"]

- name: illegal-access-rocm
  scope: line
  kind: illegal-memory-access
  fatal: true
  pattern: 'Memory access fault by GPU|HSA_STATUS_ERROR_MEMORY_(?:APERTURE_VIOLATION|FAULT)'
  reason: ROCm's runtime reports the fault itself and aborts.
  examples:
    - "Memory access fault by GPU node-3 (Agent handle: 0x5500) on address 0x7f00. Reason: Unknown."
    - "Queue 0x7f00 aborting with error : HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION"

- name: device-assert
  scope: line
  kind: device-assert
  fatal: true
  pattern: 'device-side assert triggered|thread: \[[\d,]+\] Assertion .* failed'
  reason: A kernel's own check failed, which ends the CUDA context.
  examples: ["RuntimeError: CUDA error: device-side assert triggered"]

- name: other-core-dump
  scope: line
  kind: cuda-error
  fatal: true
  pattern: 'coredump: Detected an exception of type'
  reason: Any other GPU exception also aborts the process once core dumps are on.
  examples: ["coredump: Detected an exception of type CUDBG_EXCEPTION_WARP_ILLEGAL_INSTRUCTION (4)"]

- name: collective-timeout
  scope: line
  kind: collective-timeout
  fatal: true
  pattern: 'Watchdog caught collective operation timeout'
  reason: NCCL's watchdog gave up on a peer, and takes the process down.
  examples: ["[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"]

- name: native-crash
  scope: line
  kind: native-crash
  fatal: true
  pattern: '!!!!!!! Segfault encountered|Fatal Python error: |terminate called (?:after throwing|without an active)|\*\*\* SIG(?:SEGV|ABRT|BUS|FPE|ILL) received|Caught signal \d+ \(|^(?:double free or corruption|corrupted (?:size|double-linked)|(?:free|malloc|munmap_chunk)\(\): )'
  reason: Native code crashed or aborted, so there is no Python traceback.
  examples:
    - "!!!!!!! Segfault encountered !!!!!!!"
    - "Fatal Python error: Aborted"
    - "terminate called after throwing an instance of 'c10::Error'"
    - "free(): invalid pointer"

- name: rejected-arguments
  scope: line
  kind: bad-config
  fatal: true
  pattern: '^[\w.-]+(?: serve)?(?: .*?\])?: error: (?:unrecognized arguments|argument |ambiguous option|the following arg)'
  reason: This vLLM does not take one of the scenario's flags.
  examples:
    - "vllm: error: unrecognized arguments: --no-such-flag"
    - "vllm serve: error: argument --dtype: invalid choice: 'int3'"

- name: worker-died
  scope: line
  kind: peer-lost
  role: consequence
  fatal: true
  pattern: '^(?:Worker proc \S+ died unexpectedly|Worker \S+ pid \d+ died|Engine core proc \S+ died unexpectedly|\[shutdown\] MPClient: engine core exited unexpectedly)'
  reason: A parent noticed a death. The name that it gives can be an innocent process's.
  examples: ["Worker proc VllmWorker-1 died unexpectedly (exit code: -9), shutting down executor."]

- name: forced-kill
  scope: line
  kind: forced-kill
  pattern: '^\[shutdown\] .*(?:sending SIGKILL|force killing remaining processes)|resorting to SIGKILL'
  reason: A process would not stop by itself, so vLLM killed it, and will still exit 0.
  examples:
    - "[shutdown] Executor: workers still running after SIGTERM; sending SIGKILL count=1"
    - "[shutdown] Process manager: force killing remaining processes count=2"

- name: engine-dead
  kind: peer-lost
  role: consequence
  pattern: '(?:MQ|Async)?EngineDeadError|Worker failed with error|See (?:root cause above|stack trace for root cause)|Engine core initialization failed|Engine process failed to start|WorkerProc initialization failed|died unexpectedly|died with exit code|^RuntimeError: (?:cancelled|Executor failed\.)$'
  reason: vLLM passes another process's failure upwards.
  examples:
    - "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue."
    - "RuntimeError: Worker failed with error '', please check the stack trace above"
    - "RuntimeError: cancelled"

- name: peer-lost
  kind: peer-lost
  role: consequence
  pattern: 'Connection (?:closed|reset) by peer|BrokenPipeError|Broken pipe|^EOFError|remote process exited|Connection was likely closed'
  reason: The other end of a connection between ranks went away first.
  examples: ["RuntimeError: [gloo/transport/tcp/pair.cc:1] Connection closed by peer [127.0.0.1]:9"]

- name: disk-full
  kind: disk-full
  machine: true
  pattern: '^OSError: \[Errno (?:28|122)\]'
  reason: The disk or the quota is used up.
  examples: ["OSError: [Errno 28] No space left on device"]

- name: shm-exhausted
  kind: shm-exhausted
  machine: true
  pattern: 'Insufficient space in /dev/shm|Error while creating shared memory segment'
  reason: /dev/shm is too small; under Docker, the scenario's shm_size sets it.
  examples: ["RuntimeError: Insufficient space in /dev/shm: 160 MiB needed"]

- name: model-access
  kind: model-load
  machine: true
  pattern: 'GatedRepoError|You are trying to access a gated repo'
  reason: This machine's token does not open a model that vLLM had to fetch by itself.
  examples: ["OSError: You are trying to access a gated repo."]

- name: unusable-device
  kind: machine
  machine: true
  pattern: 'NVIDIA driver on your system is too old|driver version is insufficient|unsupported display driver|Failed to infer device type'
  reason: This build cannot use this machine's driver, or was made for another kind of device.
  examples:
    - "RuntimeError: The NVIDIA driver on your system is too old (found version 12040)."
    - "RuntimeError: Failed to infer device type"

- name: port-in-use
  kind: port-in-use
  pattern: '(?i)address already in use'
  reason: Two of vLLM's processes can race for one port, so this is not blamed on the machine.
  examples: ["zmq.error.ZMQError: Address already in use (addr='tcp://127.0.0.1:20000')"]

- name: device-overlap
  kind: device-overlap
  pattern: 'overlapping devices|Duplicate GPU detected'
  reason: Two ranks took the same GPU.
  examples: ["RuntimeError: CUDASymmetricMemoryAllocator::rendezvous: detected allocations from overlapping devices"]

- name: gpu-oom
  kind: gpu-oom
  pattern: '(?:CUDA|HIP)(?: error:)? out of memory|Free memory on device'
  reason: The GPU has less memory than this configuration takes.
  examples: ["torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."]

- name: kv-cache-too-small
  kind: kv-cache-too-small
  pattern: 'No available memory for the cache blocks|larger than the (?:available KV cache memory|maximum number of tokens that can be stored)'
  reason: The weights fit, but one request of the longest allowed length does not.
  examples: ["ValueError: No available memory for the cache blocks."]

- name: nccl-error
  kind: nccl-error
  pattern: 'NCCL error'
  reason: NCCL refused a call.
  examples: ["RuntimeError: NCCL error: unhandled cuda error"]

- name: cuda-error
  kind: cuda-error
  pattern: 'CUDA (?:driver )?error|HIP error|CUBLAS_STATUS_|Triton Error \[CUDA\]'
  reason: Any other error of the GPU's runtime.
  examples: ["RuntimeError: CUDA error: invalid device ordinal"]

- name: bad-config
  kind: bad-config
  pattern: 'validation errors? for \w+Config'
  reason: vLLM refused its settings.
  examples: ["pydantic_core._pydantic_core.ValidationError: 1 validation error for ModelConfig"]

- name: rpc-timeout
  kind: hang
  pattern: 'RPC call to \S+ timed out|Timed out waiting for engine'
  reason: vLLM gave up waiting for one of its own processes.
  examples: ["TimeoutError: RPC call to execute_model timed out."]
