"""The files of a recording, and every field of its manifest and its events.

docs/recordings.md is their manual. The fields are the JSON's own dictionaries, typed for mypy.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NotRequired,
    ParamSpec,
    Required,
    Self,
    TypedDict,
    TypeGuard,
    TypeVar,
    cast,
)

from harness.core.errors import UsageError

RECORDING_FORMAT = 1

# In the folder of a run.
INDEX = "index.json"
JUNIT = "junit.xml"
# In the recording of one attempt.
MANIFEST = "manifest.json"
EVENTS = "events.jsonl"
COMBINED_LOG = "combined.log"
LINE_INDEX = "lines.tsv"
RANK_LOGS = "ranks"
VERDICT = "verdict.json"
ACCURACY_LOG = "accuracy.log"
STACKS = "stacks"
DUMPS = "dumps"
# Folders within a recording, each a recording itself.
RESTART = "restart"
REFERENCE = "reference"
FIRST_TRY = "crowded"
WITH_DUMPS = "with-dumps"
BLOCKING = "blocking"
PREFLIGHT = "preflight"
KNOWN_GOOD = "known-good"
FOLLOW_UPS = (WITH_DUMPS, BLOCKING, PREFLIGHT, KNOWN_GOOD)


# manifest.json. A field is NotRequired if it does not always apply, or older recordings lack it.


class Validation(NamedTuple):
    """Marks a field that reports rely on, so that its damage shows when it is first read."""

    is_strict: bool = False
    least: int | None = None
    most: int | None = None


_T = TypeVar("_T")
_Validated = Annotated[_T, Validation()]
_ParallelSize = Annotated[int, Validation(is_strict=True, least=1, most=1024)]


class TopologyFields(TypedDict):
    """The parallel sizes of a case."""

    dp: _ParallelSize  # the data-parallel size
    tp: _ParallelSize  # the tensor-parallel size
    pp: _ParallelSize  # the pipeline-parallel size
    ep: Annotated[bool, Validation(is_strict=True)]  # whether expert parallelism is on
    dcp: NotRequired[_ParallelSize]  # the decode-context-parallel size, if it is above 1


class MadeByFields(TypedDict):
    """Who made the recording, and on which machine."""

    user: str  # the login name, or else the uid
    host: str  # the name of the machine that ran the harness


class BaseFields(TypedDict):
    """What was read from the deployment file that a scenario extends."""

    source: str  # which part of the file, in words
    files: dict[str, str]  # a digest of each file's text, by its path from the scenario
    keys: dict[str, Any]  # as a scenario has them, before the scenario's own were merged in
    assumed: list[str]  # a sentence for each guess
    left_out: list[str]  # each setting that is not among `keys`, and why


class HostFields(TypedDict):
    """The machine that ran the harness."""

    kernel: str  # Linux's release
    architecture: str  # such as x86_64
    cores: int  # how many the harness or the job may use


class PatchFields(TypedDict):
    """A patch that was applied to the target."""

    source: _Validated[str]  # as for --patch, or pr:N
    origin: str  # in words, with the commits where there are any
    digest: _Validated[str]  # of the diff
    files: Sequence[str]  # those of the package that it changed
    ignored: Sequence[str]  # those that it names outside the package
    diff: str  # the whole patch


class TargetFields(TypedDict):
    """The vLLM that ran."""

    spec: _Validated[str]  # as for --vllm, with `latest` pinned
    version: _Validated[str]  # as vLLM reports it
    python: str  # the path of its interpreter
    executable: str  # the path of its `vllm` command
    packages: NotRequired[_Validated[dict[str, str]]]  # each installed version, by name
    image_name: NotRequired[str | None]  # in a container, the unpatched image
    image_id: NotRequired[str | None]  # the image that ran
    image_digest: NotRequired[str | None]  # the registry's digest of the unpatched image
    mounts: NotRequired[Sequence[str]]  # the host's folders that a container needs to run it
    dependencies_as_of: NotRequired[str | None]  # the day as of which they were resolved
    additions: NotRequired[_Validated[Sequence[str]]]  # from --with
    patches: NotRequired[_Validated[Sequence[PatchFields]]]  # a pull request's, then --patch's
    cuda: NotRequired[str | None]  # the version that its torch is built for
    variant: NotRequired[str | None]  # such as cu129, if the driver ruled out the default build
    missing_tools: NotRequired[Sequence[str]]  # of the compilers that build kernels on first use


class ModelFields(TypedDict):
    """The model that was served."""

    name: str  # of the model that ran
    folder: str  # the path that vLLM was given
    dummy_weights: bool  # whether its weights were random
    stands_in_for: NotRequired[str | None]  # the scenario's model, if this is its stand-in
    revision: NotRequired[str | None]  # its commit on the Hub
    mounts: NotRequired[Sequence[str]]  # the host's folders that a container needs to read it
    dtype: NotRequired[str | None]  # if the harness chose one
    has_experts: NotRequired[bool]  # whether it is a mixture of experts
    layers: NotRequired[Sequence[int] | None]  # how many ran, of how many
    companions: NotRequired[dict[str, str]]  # the path of each adapter, draft model and tokenizer
    must_accept_drafts: NotRequired[bool]  # whether speculation fails if it accepts no token


class GpuFields(TypedDict):
    """One of the case's GPUs."""

    index: int  # in PCI order
    uuid: str  # by which events name it
    name: str  # the product's
    memory_bytes: int  # in all
    driver: str  # the driver's version
    compute_capability: str  # such as 9.0


class GpuLinkFields(TypedDict):
    """How two GPUs are connected."""

    gpus: list[str]  # the pair's UUIDs
    pcie: NotRequired[str]  # the path between them
    nvlink: NotRequired[bool]  # whether NVLink joins them


class OfflineNodeFields(TypedDict, total=False):
    """What an offline node's command line does not show."""

    flags: list[str]  # the engine's arguments
    envs: list[dict[str, str]]  # the further variables of each DP rank


class RayStartFields(TypedDict):
    """How a node's part of a private Ray cluster was started."""

    command: list[str]  # its `ray start`; `<short>` is a temporary folder
    env: dict[str, str]  # the variables that it got besides the node's


class NodeFields(OfflineNodeFields):
    """How one node was started."""

    command: list[str]  # of its top process; empty on a node that only has Ray's actors
    env: dict[str, str]  # the variables that were set; `<scratch>` is its temporary folder
    private_folders: NotRequired[list[str]]  # the variables that got a fresh folder
    host: NotRequired[str]  # under Slurm, its machine
    ray: NotRequired[RayStartFields]  # with Ray on several nodes


class ServerFields(TypedDict):
    """One replica of a role, or the router."""

    role: str  # prefill, decode or router
    replica: int  # counted from 0 in each role
    is_restarted: bool  # whether it takes the place of one that a fault has ended
    nodes: list[int]  # their places in the manifest's `nodes`
    topology: TopologyFields  # its own parallel sizes
    mode: str  # such as eager or graph
    gpus: list[str]  # their UUIDs
    uses_nixl: bool  # whether its connector is NIXL, or has it
    kv_lease: float | None  # seconds for which it keeps blocks that nobody fetches, if known


class RunningServerFields(TypedDict):
    """A server that somebody else had started, as it was before the load."""

    engines: list[int]  # the DP engines in its /metrics; none if that does not show them
    was_busy: bool  # whether it had requests
    logs: list[str]  # the files and commands that were followed
    left_out: dict[str, str]  # the reason for each part of the scenario that was not run


class GpuWatchFields(TypedDict, total=False):
    """The manifest's fields that are added once NVML watches the GPUs."""

    driver_cuda: str | None  # the newest CUDA that the driver supports
    gpu_links: list[GpuLinkFields]  # one for each pair of `gpus`
    gpus_watched: list[str]  # the UUIDs of those whose Xids would be seen


class OptionFields(TypedDict):
    """The manifest's fields that hold options as they were given."""

    rules: NotRequired[_Validated[str | None]]  # the path of the user's own rules
    share_gpu: bool  # whether --share-gpu was on
    strict: bool  # whether --strict was on
    dependencies_as_of: NotRequired[str | None]  # the option's value
    base_image: NotRequired[str | None]  # the option's value
    share_compile_cache: NotRequired[bool]  # whether --share-compile-cache was on
    launch_anyway: NotRequired[bool]  # whether --launch-anyway was on
    core_dumps: NotRequired[bool]  # whether --core-dumps was on


class Manifest(OptionFields, GpuWatchFields):
    """How a case was run."""

    format: NotRequired[int]  # RECORDING_FORMAT, which is added when it is written
    harness: str  # the version of vllm-harness
    started: str  # the time in UTC, in ISO 8601
    case: str  # its id
    file: NotRequired[_Validated[str]]  # the scenario's path
    device: _Validated[str]  # cuda or cpu; with --url also unknown
    topology: _Validated[TopologyFields]  # the parallel sizes
    scenario: _Validated[dict[str, Any]]  # its resolved keys, as scenario/schema.py has them
    seed: int  # the scenario's
    base: NotRequired[BaseFields]  # if it extends a deployment file
    load_seconds: NotRequired[float]  # in an exploration, the time for the load
    made_by: NotRequired[MadeByFields]  # so that a bundle can leave these names out
    host: NotRequired[_Validated[HostFields]]  # the machine; under Slurm, the job's first
    stand_ins: list[str]  # a sentence for each thing that stands in for the real one
    url: NotRequired[_Validated[str]]  # of --url, without its user and password
    # The rest is absent if the case never got as far as a launch.
    job: NotRequired[str | None]  # under Slurm, its id
    pod_variables: NotRequired[dict[str, object]]  # the pod template's `env` and `envFrom`
    target: NotRequired[_Validated[TargetFields]]  # the vLLM that ran
    runtime: NotRequired[_Validated[str]]  # such as local or docker
    mode: NotRequired[_Validated[str]]  # such as eager or graph
    model: NotRequired[_Validated[ModelFields]]  # the model that ran
    gpus: NotRequired[list[GpuFields]]  # those that it held
    driver: NotRequired[str | None]  # the version of NVIDIA's driver
    nodes: NotRequired[list[NodeFields]]  # the head is the first
    servers: NotRequired[list[ServerFields]]  # with roles; `topology` is then a decoder's
    running_server: NotRequired[RunningServerFields]  # with --url; `scenario` is what was run
    overrides: NotRequired[list[str]]  # a sentence for each departure from the scenario
    moved: NotRequired[dict[str, str]]  # by this host's path, that of a file on other machines


# events.jsonl. `EventKind`, below, says which kind of event has which of these.


class NoFields(TypedDict):
    """An event that has only its time and its kind."""


class ReasonFields(TypedDict):
    """Why a case was skipped or interrupted."""

    reason: str  # in words


class MachineErrorFields(TypedDict):
    """An error of the machine or the harness."""

    message: str  # what went wrong
    traceback: NotRequired[str]  # if the harness itself failed
    evicted: NotRequired[bool]  # Slurm took the job back
    refused: NotRequired[bool]  # the model's config.json rules the scenario out


class PidFields(TypedDict):
    """Which process an event is about."""

    node: int  # its place in the manifest's `nodes`
    pid: int  # as that node sees it


class ProcessFields(PidFields):
    """A process that has started, or has changed its title."""

    ppid: int  # its parent's pid
    title: str  # its command line, or the title that it gave itself


class FrozenFields(PidFields):
    """A process that a signal has stopped, or has let continue."""

    is_frozen: bool  # false once it continues


class DriverFields(PidFields):
    """The process that has one DP rank's `LLM` in an offline case."""

    engine: int  # its DP rank


class ExitFields(PidFields):
    """How a process ended."""

    code: int | None  # negative for a signal; None if it could not be learnt
    oom: NotRequired[bool]  # the OOM killer ended it


class GpuMemoryFields(TypedDict):
    """The memory in use on each GPU at one moment."""

    when: Literal["before", "peak", "after"]  # relative to vLLM's run
    bytes: dict[str, int]  # in use, by UUID


class GpuEventFields(TypedDict):
    """An Xid, new ECC errors or the loss of a GPU, as NVML reports it."""

    gpu: str  # its UUID
    xid: NotRequired[int]  # the driver's number for the error
    ecc: NotRequired[str]  # corrected or uncorrected
    count: NotRequired[int]  # of new ECC errors
    lost: NotRequired[bool]  # it no longer answers the driver
    during_kill: NotRequired[bool]  # a rank was being killed when the Xid came
    shared: NotRequired[bool]  # another program was using the GPU when the Xid came


class GpuProcessFields(TypedDict):
    """One process on one GPU."""

    gpu: str  # its UUID
    bytes: int | None  # of GPU memory that the process holds
    node: NotRequired[int]  # if it is known to be one of vLLM's ranks
    pid: NotRequired[int]  # likewise


class GpuProcessesFields(TypedDict):
    """The processes on the GPUs once the server is ready."""

    processes: list[GpuProcessFields]  # one for each process on each GPU


class ProcessUsageFields(PidFields):
    """What one process holds."""

    memory: int  # bytes that are anonymous or shared, in RAM or in swap; no pages of files
    mapped: int  # bytes that it may write to, touched or not
    threads: int  # how many it has
    files: NotRequired[int]  # how many it has open, sockets too


class UsageFields(TypedDict):
    """One sample of what vLLM holds."""

    processes: list[ProcessUsageFields]  # all of every node
    gpus: dict[str, int]  # bytes in use, by UUID, without programs that were there before


class EngineGaugeFields(TypedDict):
    """One DP engine's gauges in /metrics."""

    engine: int  # its DP rank
    running: int  # requests
    waiting: int  # requests
    kv_usage: float  # the share of its KV cache that is in use
    kv_usage_before: float  # the same before the load


class IdleFields(TypedDict):
    """What the engines still held when a load had ended."""

    engines: list[EngineGaugeFields]  # those that have the gauges
    is_generating: bool  # whether tokens were still being counted
    seconds: float  # that the harness waited for them to be idle


class ListeningFields(TypedDict):
    """Where the server has begun to answer."""

    port: NotRequired[int]  # absent offline


class EnginesFields(TypedDict):
    """The counts that show each DP engine to be generating."""

    tokens: list[int]  # generated so far, by DP engine


class ApiServerFields(TypedDict):
    """One of the API servers of external or hybrid load balancing, once it has answered."""

    node: int  # its place in the manifest's `nodes`
    planned: list[int]  # the DP engines that it should have
    engines: list[int]  # those that its /metrics lists


class EngineTransferFields(TypedDict):
    """What one DP engine of a role has counted over some requests."""

    server: str  # such as decode0
    engine: int  # its DP rank
    prompts: int  # how many it began to answer
    transferred: int  # prompt tokens that came from the connector
    cached: int  # those from its own prefix cache
    computed: int  # those that it computed
    failed: int  # transfers and notifications
    expired: int  # requests whose blocks nobody fetched within the lease


class TransfersFields(TypedDict):
    """The servers' counters over one part of the run."""

    over: Literal["pairs", "router", "load", "restart"]  # all but `load` are long, fresh prompts
    engines: list[EngineTransferFields]  # those whose /metrics has the counters


class HeldBlocksFields(TypedDict):
    """Whether one server freed its KV blocks, after a load or another server's fault."""

    server: str  # such as prefill0
    kv_usage: float | None  # the largest share that an engine still held; None without gauges
    requests: int  # that were still running or waiting
    seconds: float  # that the harness waited


class RestartFields(TypedDict):
    """The end of the wait for a server that was started again after its fault."""

    server: str  # such as prefill0-restarted
    spawned: float  # the time at which it was started
    is_serving: bool  # whether requests pass through it again, also by way of a router


class ReceivedFields(TypedDict):
    """What the chunks of an answer held."""

    text: int  # bytes of text
    listed: int  # tokens, by their ids or their log-probabilities
    most: int  # tokens that the chunks are likely to stand for
    text_chunks: NotRequired[int]  # chunks with text; dropped before the answer is recorded


class LogprobFields(TypedDict):
    """The log-probabilities at one position of an answer."""

    chosen: str  # the token that was generated
    logprob: float | None  # its log-probability; None for NaN
    top: dict[str, float | None]  # those of the likeliest tokens


class ToolCallFields(TypedDict):
    """One tool call in an answer."""

    name: str  # of the function
    arguments: str  # JSON, as the model wrote it


class PooledFields(TypedDict):
    """The form of a pooling model's answer."""

    inputs: int  # each of which got a vector or a score
    dimensions: int  # of each vector; 1 for a score
    asked_dimensions: NotRequired[int]  # if the request named a number
    flaw: NotRequired[Literal["not-finite", "zero"]]  # of some vector or score


class AnswerFields(TypedDict):
    """What came back for a request."""

    asked: int  # how many tokens it asked for
    tokens: int | None  # how many it got, by the server's own count
    chunks: int  # how many came
    received: NotRequired[ReceivedFields]  # what they held
    finish_reason: str | None  # the server's
    error: str | None  # why the request failed
    may_stop_early: bool  # whether fewer tokens than `asked` are fine
    hung_up: bool  # the client did, on purpose
    first_token_seconds: float | None  # since it was sent
    last_token_seconds: float | None  # since it was sent
    seconds: float  # until it ended
    logprobs: NotRequired[list[LogprobFields]]  # one for each token, if they were asked for
    text: NotRequired[str]  # only where a check reads it
    tool_calls: NotRequired[list[ToolCallFields]]  # likewise
    stream_flaw: NotRequired[str]  # the first chunk that cannot follow those before it
    prompt_tokens: NotRequired[int]  # by the server's own count
    prompt_ids: NotRequired[int]  # how many were sent, if the server has to use just those
    room: NotRequired[int]  # the most tokens that the server's limits allow a short answer
    negative_ids: NotRequired[int]  # how many of its token ids were negative
    servers: NotRequired[list[str]]  # with roles, those that it was sent to, in order
    cached_tokens: NotRequired[int]  # of its prompt, if the server tells and there were any
    pooled: NotRequired[PooledFields]  # from a pooling model, which is asked for no tokens


RequestStage = Literal[
    "startup", "load", "outputs", "control", "speculation", "recount", "stress", "placeholder",
    "idle", "probe", "rerun",  # a probe before the load, one within it, and the load around those
    "gauges",  # makes an engine step, which sets them
    "pooled",  # for the `outputs` of a pooling model
    "transfer",  # a long, fresh prompt, whose KV cache a decoder has to fetch
    "survivor", "retry",  # after a role's fault; one that may fail while a router finds its way
    "step",  # shows what a step of the load has done
]  # fmt: skip
StepPurpose = Literal[
    "baseline", "outputs",  # a probe before any step, and the same once the server is back
    "cached", "cleared",  # one prompt, before and after a step that clears the prefix cache
    "held",  # sent while the server is paused or asleep
    "adapter",  # a probe for an adapter that a step has loaded
]  # fmt: skip


class RequestLabels(TypedDict, total=False):
    """What a request was sent for."""

    stage: Required[RequestStage]  # the part of the run that sent it
    pattern: int  # in a load, its pattern's place in the scenario's `load`
    mix: int  # in a load with a `mix`, its kind's place there
    number: int  # its place among the requests of its pattern or stage
    prompt: int  # for outputs and controls, its prompt's place in their list
    is_greedy: bool  # for outputs, whether it was sampled at temperature 0
    control: int  # for controls, which of the load's
    has_input: bool  # for controls, whether it has the adapter or picture under test
    turn: int  # for controls, which round; there is one for each DP engine
    round: int  # for probes, how often their pattern, or the idle server, has had probes before
    is_cached: bool  # for probes, whether the prefix cache has seen the prompt
    marker: str  # for long probes, the number that the prompt asks to recall
    in_flight: int  # for probes beside a command, the requests that vLLM was running
    purpose: StepPurpose  # for steps, what it is to show
    steps: int  # for steps, how many the server had taken when it was sent


class RequestFields(RequestLabels, AnswerFields):
    """A request that has ended, with its answer."""

    engine: int | None  # the DP engine that it was pinned to
    drafted: NotRequired[int | None]  # for speculation, tokens drafted; None without the metric
    accepted: NotRequired[int | None]  # for speculation, tokens accepted; likewise


class PatternCounts(TypedDict, total=False):
    """What was counted while a pattern ran."""

    sent: int  # requests; absent for a command
    tokens: int  # that were generated; for a pooling model, those of the prompts
    lacks_counter: bool  # /metrics did not give the tokens
    by_engine: list[int]  # with DP, the tokens of each engine
    errors: int  # requests that vLLM counted with that finish reason
    code: int | None  # a command's exit code; None if it ran out of time
    last_line: str | None  # of a command's output
    responses: dict[str, int]  # vLLM's responses to a command, by class such as 2xx
    began: float  # the time at which a command was started
    most_running: int  # the most requests of a command that vLLM ran at once
    figures: dict[str, float | list[float] | None]  # that a command reported; None for NaN
    figures_error: str  # why they could not be read


class PatternDoneFields(PatternCounts):
    """The end of one pattern of the load."""

    pattern: int  # its place in the scenario's `load`
    seconds: float  # that it took


class StepPlace(TypedDict):
    """One step of a pattern's `before` or `during`."""

    number: int  # its place among all steps that the server has taken
    step: str | dict[str, Any]  # as a scenario has it
    pattern: int  # its pattern's place in the scenario's `load`
    when: Literal["before", "during"]  # that pattern


class StepEvidence(TypedDict, total=False):
    """What shows whether a step took effect."""

    error: str  # why it failed
    states: list[bool]  # by API server, whether it then is paused, is asleep or lists the adapter
    statuses: list[int]  # by API server, of a request for the adapter that was unloaded
    gpus_before: dict[str, int]  # bytes in use before a sleep, by UUID
    gpus_after: dict[str, int]  # and while it lasts
    chunks_meanwhile: int  # that streams got in the pause or sleep which this step ends
    preemptions: int  # so far, by vLLM's count, after a pause that waits
    changed: int  # tensors whose checksum is another after reset_weights


class StepFields(StepPlace, StepEvidence):
    """A step that the server has answered."""

    began: float  # the time at which it was asked for
    seconds: float  # until the answer


class ProbedFields(TypedDict):
    """The end of one round of a pattern with probes."""

    pattern: int  # its place in the scenario's `load`
    round: int  # counted from 0
    preemptions: int | None  # meanwhile, by vLLM's count; None without the metric


class SendingFields(TypedDict):
    """One time that a prompt of the offload pattern was sent."""

    number: int  # of its request
    cached: NotRequired[int]  # tokens from the prefix cache; absent if vLLM did not count them
    loaded: NotRequired[int]  # tokens from the connector; likewise


class RepeatedFields(TypedDict):
    """What became of one prompt of the offload pattern."""

    pattern: int  # its place in the scenario's `load`
    engine: int  # the DP engine that got it
    prompt_tokens: int  # its length
    before: list[SendingFields]  # the two before its eviction
    after: list[SendingFields]  # one after each eviction, until it was loaded
    reset_error: str | None  # why the prefix cache could not be reset


class PooledRoundsFields(TypedDict):
    """One way of sending a pooling model the same texts again."""

    way: Literal["first", "alone", "batch", "busy"]  # `first` is alone too, but before the load
    distances: list[list[float]]  # from the usual answers, by round and by text; 0 if not sent
    pattern: NotRequired[int]  # if busy, its place in the scenario's `load`
    most_in_flight: NotRequired[int]  # if busy, the most requests that were open with a probe


class PooledOutputsFields(TypedDict):
    """A pooling model's `outputs`, whose requests have the stage `pooled`."""

    values: list[list[float]]  # each prompt's vector or score alone, before the load
    repeats: list[PooledRoundsFields]  # of the prompts, and of three texts of filler words
    by_engine: list[
        int
    ]  # with DP, the tokens that each engine had of those sent alone or in a batch


class EvaluationFields(TypedDict, total=False):
    """What lm-eval reported."""

    metric: str  # with its filter
    due: int  # samples that the task has, within the limit
    scores: list[float]  # of each sample, in the task's order
    prompts: str  # a digest of the samples' prompts and targets
    error: str  # why there is no score
    request_failed: bool  # that error came from a request or its answer


class AccuracyFields(PatternCounts, EvaluationFields):
    """The end of lm-eval's run, which is counted as a load's command is."""

    seconds: float  # that it took
    lm_eval: str  # its version


class LoadCutFields(TypedDict):
    """How far the load had got when an exploration's time ran out."""

    patterns: int  # how many had run


class NextLoadFields(TypedDict):
    """The start of a further load, which a search sends to a server that is still healthy."""

    load: list[dict[str, Any]]  # its patterns, which are numbered on from the earlier ones


class LoadDoneFields(TypedDict):
    """The end of the load and its checks."""

    corrupted: NotRequired[int]  # requests with NaN in their logits, by vLLM's count


class CountersFields(TypedDict):
    """Whether a running server's counters are of this run's requests, and of no others."""

    sent: int  # requests of this run, and of the programs that it ran
    finished: int  # meanwhile, by the server's count
    doubt: str | None  # why /metrics is not that of the one server that answered


class NotSentFields(TypedDict):
    """A request of the user's own client that could have changed a running server."""

    call: str  # its method and its path


class FollowedLogFields(TypedDict):
    """One log of a running server, at the end of the run."""

    name: str  # the file or the command
    lines: int  # that came during the run
    has_end_mark: bool  # whether it shows the run's last request
    ending: str | None  # how its command ended, if that was before the run did
    writers: dict[str, str]  # by a node's number in lines.tsv, its pod, container or log


WaitStage = Literal["startup", "load", "shutdown", "collective"]


class GaveUpFields(TypedDict):
    """A timeout that ran out."""

    stage: WaitStage  # whose timeout ran out
    seconds: float  # that timeout
    unfinished: NotRequired[int]  # in a load, the requests that were open
    server: NotRequired[str]  # with roles, if only this one was waited for


class CompilingFields(TypedDict):
    """A stall that was excused because vLLM was compiling."""

    seconds: float  # the stall timeout
    sign: str | None  # what showed that vLLM was compiling


class CpuSampleFields(TypedDict):
    """One interval in which the wait for a CPU was measured."""

    age: float  # seconds from its end to the event
    seconds: float  # its length
    own: float  # CPU seconds that the node's processes used
    busy: float  # CPU seconds that all processes used on its cores
    waited: dict[str, float]  # by pid, seconds that its most delayed thread waited for a CPU


class CpuWaitFields(TypedDict):
    """How long a node's processes waited for a CPU."""

    node: int  # its place in the manifest's `nodes`
    cores: int  # how many it may use
    seconds: float | None  # of waiting in all; None if the kernel does not tell
    samples: list[CpuSampleFields]  # the oldest is the first


Frame = Sequence[Any]  # function, file, and for Python the line


class ProcessStateFields(TypedDict):
    """A process's state, as the kernel reports it."""

    pid: int  # as its node sees it
    state: str  # the letter in /proc/PID/stat
    wchan: str | None  # the kernel function in which it sleeps
    cpu: float | None  # the share of a core that it uses
    trouble: str | None  # why a stack is missing


class StackFields(ProcessStateFields):
    """One process's state and stack during a hang."""

    node: int  # its place in the manifest's `nodes`
    frames: list[Frame]  # of its main thread, innermost first


class LastCollectiveFields(TypedDict):
    """A rank's last collective in one process group, from torch's flight recorder."""

    group: str  # the group's name
    number: int  # its sequence number in the group
    name: str  # such as all_reduce
    sizes: list[Any]  # the shapes of its inputs
    is_done: bool  # whether it has completed


class StacksFields(TypedDict):
    """All that was gathered during a hang."""

    processes: list[StackFields]  # vLLM's own, without their helpers
    gpu_utilisation: dict[str, int]  # in percent, by UUID
    collectives: dict[str, list[LastCollectiveFields]]  # by rank
    trouble: list[str]  # why a node gave no stacks


class DumpFields(PidFields):
    """One CUDA core dump."""

    bytes: int  # its size
    file: NotRequired[str]  # its path in the recording, if it was kept
    output: NotRequired[str | None]  # what cuda-gdb said


class CoreDumpsFields(TypedDict):
    """The core dumps that were looked for after a kernel's fault."""

    is_on: bool  # whether the driver was asked for dumps
    has_debugger: bool  # whether cuda-gdb is at hand
    dumps: list[DumpFields]  # in the order in which their processes faulted


class NodeFactsFields(TypedDict):
    """What a node looks like without torch."""

    interfaces: list[str]  # the network interfaces that are up
    shm_free: int | None  # bytes in /dev/shm; None if it has no limit
    driver_cuda: NotRequired[int]  # from cuDriverGetVersion
    cuda_init: NotRequired[int]  # the result of cuInit


class CollectiveFields(TypedDict, total=False):
    """Either a node's `facts`, or the progress of one `rank`."""

    node: int  # its place in the manifest's `nodes`
    facts: NodeFactsFields  # once for each node
    rank: int  # that the rest is about
    step: str  # that it begins: import, connect, nccl, peers or done
    torch: str  # torch's version
    cuda: str | None  # the version that torch is built for
    peers: list[int]  # the GPUs to which it can copy directly
    error: str  # the exception that ended it
    code: int  # its exit code, unless that is 0


class SignalFields(TypedDict):
    """The signal that asked the server to stop."""

    signal: str  # its name
    to: Literal["server", "group"]  # each node's top process, or that one's process group
    when: str  # the scenario's `shutdown.when`, or `failure`
    server: NotRequired[str]  # with roles, each has a signal of its own


class RayStopFields(TypedDict):
    """The SIGTERM to one node's `ray start`, once vLLM has gone."""

    node: int  # its place in the manifest's `nodes`


class FaultFields(PidFields):
    """The signal with which the harness killed or froze a rank on purpose."""

    signal: str  # its name
    rank: int | None  # that the process holds; None if all processes of a server got the signal
    server: NotRequired[str]  # with roles, whose process it is


class FinishedFields(TypedDict):
    """The end of an offline case's work."""

    code: NotRequired[int | None]  # a script's exit code


class StressDoneFields(TypedDict):
    """What became of the streams that were open during a stop."""

    unfinished: int  # streams that had neither ended nor failed


class ShmFileFields(TypedDict):
    """A file that was left in /dev/shm."""

    node: int  # its place in the manifest's `nodes`
    name: str  # in /dev/shm
    bytes: int  # its size
    ours: bool  # whether one of vLLM's processes was seen to hold it
    in_use: bool  # whether a process still holds it
    first_held_by: NotRequired[list[int]]  # the pids that held it when it was first seen


class LeftoversFields(TypedDict):
    """What was still there when everything should have gone."""

    processes: list[PidFields]  # that were still running
    shm: list[ShmFileFields]  # files that appeared in /dev/shm and stayed
    ports: list[int]  # that were still open


Keywords = ParamSpec("Keywords")
Fields = TypeVar("Fields", bound=Mapping[str, object], covariant=True)


@dataclass(frozen=True)
class Event(Generic[Fields]):
    """One line of events.jsonl."""

    time: float  # seconds since the recording began
    kind: str  # one of `EventKind`, unless a newer harness wrote it
    fields: Fields  # the rest of the line


AnyEvent = Event[Mapping[str, object]]
RequestEvent = Event[RequestFields]


class TypedKind(str, Generic[Keywords, Fields]):
    """The name of a kind of event. It tells mypy which fields to expect in reads and writes."""

    def __new__(cls, name: str, _fields: Callable[Keywords, Fields] | None = None) -> Self:
        return super().__new__(cls, name)

    def matches(self, event: AnyEvent) -> TypeGuard[Event[Fields]]:
        return event.kind == self


class EventKind:
    """Every kind of event, with its fields."""

    SKIPPED = TypedKind("skipped", ReasonFields)  # the case cannot run here
    MACHINE_ERROR = TypedKind("machine-error", MachineErrorFields)  # not vLLM's fault
    PLACED = TypedKind("placed", NoFields)  # it has its devices, after fetching and waiting
    GPU_MEMORY = TypedKind("gpu-memory", GpuMemoryFields)
    GPU_EVENT = TypedKind("gpu-event", GpuEventFields)  # an Xid, new ECC errors, or a lost GPU
    GPU_PROCESSES = TypedKind("gpu-processes", GpuProcessesFields)  # once the server is ready
    USAGE = TypedKind("usage", UsageFields)  # each second, and less often in a long pattern
    IDLE = TypedKind("idle", IdleFields)  # after each load
    SPAWNED = TypedKind("spawned", PidFields)  # a node's top process
    RAY_START = TypedKind("ray-start", PidFields)  # a node's `ray start`
    PROCESS = TypedKind("process", ProcessFields)  # any process, when born or retitled
    FROZEN = TypedKind("frozen", FrozenFields)  # a signal stopped a process, or let it continue
    DRIVER = TypedKind("driver", DriverFields)  # offline, the process with a DP rank's `LLM`
    EXIT = TypedKind("exit", ExitFields)  # of any process
    LISTENING = TypedKind("listening", ListeningFields)  # our server answers, but may not work
    ENGINES = TypedKind("engines", EnginesFields)  # the proof that each DP engine works
    API_SERVER = TypedKind("api-server", ApiServerFields)  # only where a server has several
    TRANSFERS = TypedKind("transfers", TransfersFields)  # with roles
    HELD_BLOCKS = TypedKind("held-blocks", HeldBlocksFields)  # with roles
    RESTART = TypedKind("restart", RestartFields)  # after a role's fault
    READY = TypedKind("ready", NoFields)  # the startup is over
    EXTERNAL_CLIENT = TypedKind(
        "guest", NoFields
    )  # a program sends requests, which are not recorded
    REQUEST = TypedKind("request", RequestFields)  # when it has ended
    PATTERN_DONE = TypedKind(
        "pattern-done", PatternDoneFields
    )  # one entry of the scenario's `load`
    STEP_BEGAN = TypedKind("step-began", StepPlace)
    STEP = TypedKind("step", StepFields)  # when it has ended
    PROBED = TypedKind("probed", ProbedFields)  # a pattern has been sent again, with probes
    REPEATED = TypedKind("repeated", RepeatedFields)  # a prompt was evicted and sent again
    POOLED_OUTPUTS = TypedKind("pooled-outputs", PooledOutputsFields)  # after each load
    ACCURACY = TypedKind("accuracy", AccuracyFields)  # lm-eval has ended
    NEXT_LOAD = TypedKind("next-load", NextLoadFields)
    LOAD_CUT = TypedKind("load-cut", LoadCutFields)  # an exploration's time ran out
    LOAD_DONE = TypedKind("load-done", LoadDoneFields)  # the load and its checks are over
    COUNTERS = TypedKind("counters", CountersFields)  # with --url, after the load
    NOT_SENT = TypedKind("not-sent", NotSentFields)  # with --url
    FOLLOWED_LOG = TypedKind("followed-log", FollowedLogFields)  # with --url
    GAVE_UP = TypedKind("gave-up", GaveUpFields)  # the run stopped waiting for something
    COMPILING = TypedKind("compiling", CompilingFields)  # a stall was excused
    CPU_WAIT = TypedKind("cpu-wait", CpuWaitFields)  # how long a node's processes waited for a CPU
    STACKS = TypedKind("stacks", StacksFields)  # after a hang
    CORE_DUMPS = TypedKind("core-dumps", CoreDumpsFields)  # after a kernel's fault
    COLLECTIVE = TypedKind("collective", CollectiveFields)  # a report of the plain all-reduce
    SIGNAL = TypedKind("signal", SignalFields)  # the request to stop
    FAULT = TypedKind("fault", FaultFields)  # the harness killed or froze a rank on purpose
    FINISHED = TypedKind("finished", FinishedFields)  # offline work has come to its own end
    STRESS_DONE = TypedKind("stress-done", StressDoneFields)  # the streams open during a stop
    RAY_STOP = TypedKind("ray-stop", RayStopFields)
    LEFTOVERS = TypedKind("leftovers", LeftoversFields)  # when everything should have gone
    CLEAN_UP = TypedKind("clean-up", NoFields)  # from here on, the harness is the one that kills
    INTERRUPTED = TypedKind("interrupted", ReasonFields)  # by a signal or the deadline
    CLOSED = TypedKind("closed", NoFields)  # without it, the recording was cut off


@dataclass(frozen=True, slots=True)
class Line:
    """One line of a log, with its time and the process that wrote it."""

    number: int
    time: float
    node: int
    pid: int  # of the writer; 0 where unknown
    text: str


def require_readable(what: object, its_format: int, newest_known: int) -> None:
    if its_format > newest_known:
        raise UsageError(f"{what} was written by a newer vllm-harness; upgrade to read it")


def read_manifest(folder: Path) -> Manifest:
    manifest: Manifest = json.loads((folder / MANIFEST).read_bytes())
    require_readable(folder, manifest["format"], RECORDING_FORMAT)
    return manifest


def no_manifest() -> Manifest:
    """Stands in where only a verdict is left to report."""
    return cast(Manifest, {})


def write_atomically(file: Path, content: str) -> None:
    draft = file.with_name(f".{file.name}.draft")
    draft.write_text(content, "utf-8")
    os.replace(draft, file)


def write_json(file: Path, value: Any) -> None:
    write_atomically(file, json.dumps(value, indent=2) + "\n")
