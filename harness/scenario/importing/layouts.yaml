# Where other tools' files have the settings of a vLLM server. `Layout`, in layouts.py, explains the keys.
# A path starts at the server, or with / at the document. * is every entry, and {key} the server's own key.

- name: production-stack's values
  has: [servingEngineSpec.modelSpec]
  servers: [servingEngineSpec.modelSpec.*]
  model: [modelURL]
  image: [repository]
  tag: [tag]
  settings: [vllmConfig]
  flags:
    enable-lora: [enableLoRA]
    enable-auto-tool-choice: [enableTool]
    tool-call-parser: [toolCallParser]
    chat-template: [chatTemplate]
  words: [vllmConfig.extraArgs]
  env: [/servingEngineSpec.configs, env]
  secrets: {HF_TOKEN: [hf_token], VLLM_API_KEY: [/servingEngineSpec.vllmApiKey]}
  pod: {volumes: [extraVolumes]}
  mounts: [extraVolumeMounts]
  shm_size: [shmSize]
  replicas: [replicaCount]
  gpus_per_node: [requestGPU]
  fills_nodes: [raySpec.headNode]
  role: [lmcacheConfig.kvRole, name]
  derived: [lmcacheConfig.enabled, vllmConfig.v0]
  assumed: the chart adds no flags of its own; `helm template` shows them all

- name: production-stack's VLLMRuntime
  kind: VLLMRuntime
  servers: [spec]
  model: [model.modelURL]
  image: [deploymentConfig.image.name]
  settings: [vllmConfig, model]
  flags: {enable-auto-tool-choice: [model.enableTool]}
  words: [vllmConfig.extraArgs]
  env: [vllmConfig.env]
  replicas: [deploymentConfig.replicas]
  derived: [lmCacheConfig.enabled]

- name: llm-d's values
  has: [decode.containers, prefill.containers, decode.parallelism, decode.customCommand]
  servers: [prefill, decode]
  unless: {create: false, enabled: false, replicas: 0}
  model: [/modelArtifacts.uri, /model.huggingfaceId, /modelArtifacts.name, /model.name]
  model_at: /model-cache
  container: [containers.*]
  pod: {volumes: [volumes], initContainers: [initContainers]}
  script: [customCommand, vllm.customCommand]
  flags:
    tensor-parallel-size: [parallelism.tensor]
    data-parallel-size: [parallelism.data]
    data-parallel-size-local: [parallelism.dataLocal]
    served-model-name: [/modelArtifacts.name]
    max-model-len: [/model.maxModelLen]
    block-size: [/model.blockSize]
    gpu-memory-utilization: [/model.gpuMemoryUtilization]
  variables:
    TP_SIZE: tensor-parallel-size
    DP_SIZE: data-parallel-size
    DP_SIZE_LOCAL: data-parallel-size-local
  words: [vllm.additionalFlags]
  env: [extraEnvVars]
  nodes: [parallelism.workers]
  replicas: [replicas]
  role: ["{key}"]

- name: KServe's LLMInferenceService
  kind: LLMInferenceService
  servers: [spec.prefill, spec]
  model: [/spec.model.uri, /spec.model.name]
  model_at: /mnt/models
  container: [template.containers.*]
  pod: {volumes: [template.volumes], securityContext: [template.securityContext]}
  flags:
    tensor-parallel-size: [parallelism.tensor]
    pipeline-parallel-size: [parallelism.pipeline]
    data-parallel-size: [parallelism.data]
    data-parallel-size-local: [parallelism.dataLocal]
    enable-expert-parallel: [parallelism.expert]
    served-model-name: [/spec.model.name]
  words_in_variable: VLLM_ADDITIONAL_ARGS
  nodes: [parallelism.pipeline]
  replicas: [replicas]
  role: ["{key}"]
  derived: [/spec.baseRefs, /spec.model.lora]
  assumed: KServe's presets add no flags of their own

- name: KServe's InferenceService
  kind: InferenceService
  servers: [spec.predictor]
  matching: (?i)vllm|huggingface
  model: [model.storageUri, storageUri]
  model_at: /mnt/models
  container: [model, containers.*]
  inherits: {kinds: [ServingRuntime, ClusterServingRuntime], name: model.runtime}
  pod: {volumes: [volumes]}
  program: KServe's server
  flags:
    tensor-parallel-size: [workerSpec.tensorParallelSize]
    pipeline-parallel-size: [workerSpec.pipelineParallelSize]
  nodes: [workerSpec.pipelineParallelSize]
  replicas: [minReplicas]

- name: Ray Serve's settings
  has: [spec.serveConfigV2, applications]
  servers:
    - spec.serveConfigV2.applications.*.args.llm_configs.*
    - spec.serveConfigV2.applications.*.args.prefill_config
    - spec.serveConfigV2.applications.*.args.decode_config
    - applications.*.args.llm_configs.*
    - applications.*.args.prefill_config
    - applications.*.args.decode_config
  model: [model_loading_config.model_source, model_loading_config.model_id]
  container: [/spec.rayClusterConfig.workerGroupSpecs.0.template.spec.containers.0]
  is_container_idle: true
  pod: {volumes: [/spec.rayClusterConfig.workerGroupSpecs.0.template.spec.volumes]}
  settings: [engine_kwargs]
  flags: {served-model-name: [model_loading_config.model_id]}
  env: [runtime_env.env_vars]
  replicas: [deployment_config.autoscaling_config.min_replicas, deployment_config.num_replicas]
  fills_nodes: [engine_kwargs]
  role: ["{key}"]
  assumed: "`vllm serve` in place of Ray Serve, which has its own front end"

- name: Dynamo's graph
  kind: DynamoGraphDeployment
  servers: [spec.services.*, spec.components.*]
  container: [extraPodSpec.mainContainer, podTemplate.spec.containers.*]
  is_command_needed: true
  pod: {volumes: [extraPodSpec.volumes, podTemplate.spec.volumes]}
  env: [/spec.envs, /spec.env, envs]
  secret_objects: [envFromSecret]
  mounts: [volumeMounts]
  shm_size: [sharedMemory.size, sharedMemorySize]
  nodes: [multinode.nodeCount]
  gpus_per_node: [resources.limits.gpu]
  replicas: [replicas]
  role: [subComponentType, type, name, "{key}"]

- name: KubeAI's Model
  kind: Model
  servers: [spec]
  matching: (?i)vllm
  model: [url]
  image: [image]
  words: [args]
  env: [env]
  replicas: [minReplicas]
  assumed: KubeAI adds no flags of its own

- name: a recipe of srt-slurm
  has: [backend.vllm_config]
  servers: [backend.vllm_config.*]
  model: [/model.path]
  image: [/model.container]
  settings: [""]
  program: the recipe's workers
  env: [/environment, "/backend.{key}_environment"]
  binds: [/extra_mount]
  all_nodes: ["/resources.{key}_nodes", /resources.agg_nodes]
  gpus_per_node: [/resources.gpus_per_node]
  replicas: ["/resources.{key}_workers", /resources.agg_workers]
  role: ["{key}"]
  can_transfer: true

- name: a recipe of srt-slurm
  has: [roles.*.workers]
  servers: [roles.*]
  matching_document: (?i)vllm
  model: [/model.path]
  image: [/model.container]
  settings: [args]
  words: [extra_args]
  program: the recipe's workers
  env: [/environment, env]
  binds: [/extra_mount]
  all_nodes: [nodes]
  gpus_per_node: [/resources.gpus_per_node]
  replicas: [workers]
  role: ["{key}"]
  can_transfer: true

- name: one of vLLM's recipes
  has: [model.base_args]
  servers: [""]
  model: [model.model_id]
  words: [model.base_args, variants.default.extra_args]
  env: [model.base_env, variants.default.extra_env]
  is_whole: false

- name: a workload of vLLM's perf-eval
  has: [vllm.serve_args, vllm.model]
  servers: [vllm]
  model: [model]
  image: [image]
  words: [serve_args]
  env: [env]

- name: an evaluation job of vLLM's
  has: [server_args]
  servers: [""]
  model: [model_name, model]
  words: [server_args]
  env: [env]

- name: a benchmark job of vLLM's
  has: ["*.server_parameters", tests.*.server_parameters]
  servers: ["*", tests.*]
  needs: server_parameters
  settings: [/defaults.server_parameters, server_parameters]
  env: [/defaults.server_environment_variables, server_environment_variables]

- name: the values of vLLM's chart
  has: [image.command]
  servers: [""]
  image: [image.repository]
  tag: [image.tag]
  command: [image.command]
  is_command_needed: true
  env: [image.env]
  replicas: [replicaCount]

- name: a SkyPilot task
  has: [run]
  servers: [""]
  script: [run]
  is_command_needed: true
  env: [envs]
  nodes: [num_nodes]
