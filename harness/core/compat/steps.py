"""The lines that show how far a server or an offline run has come."""

import re
from enum import Enum, auto
from typing import NamedTuple

from harness.core.compat.markers import THROUGHPUT


class StepKind(Enum):
    """What a log line shows about how far vLLM has got."""

    LAUNCH = auto()  # a new server begins
    HEADLESS = auto()  # a node begins that serves another node's API server
    ENGINE = auto()  # a new engine does, which in a script can be the second
    STARTING = auto()
    ENGINE_UP = auto()
    OPENING = auto()  # the last step of a start that vLLM itself logs
    READY = auto()
    SCRIPT_READY = auto()  # if `LLM` says it; a server says the same before it listens
    REQUEST = auto()  # came in; that proves no engine to be working
    ANSWER = auto()
    THROUGHPUT = auto()
    BATCH = auto()  # an offline batch is under way
    BATCH_DONE = auto()
    LET_GO = auto()  # an engine ends in order
    STOP = auto()
    CLOSED = auto()  # an HTTP server has finished its requests and its stop
    WAITING = auto()  # printed at intervals while nothing happens
    TROUBLE = auto()  # something other than vLLM's logger reports an error


class Reach(Enum):
    """The ranks whose step a line of the startup shows."""

    RANK = auto()  # each rank logs it for itself
    NODE = auto()  # it ends a step, and some releases log it only on a node's first rank
    ENGINE = auto()
    WORLD = auto()  # the ranks begin the step together, and often only the first one says so


# The sites of V0's and V2's model runners, which log the end of a step on every rank.
LOGS_ON_EVERY_RANK = re.compile(r"(?:[\w/]+/)?model_runner\.py:")
TRAINING, ROLLOUT = "training", "a rollout"  # the labels of a trainer's batches


class StepMarker(NamedTuple):
    """A pattern for the log line of one step."""

    sign: StepKind
    label: str
    pattern: str
    is_vllms_own: bool = True  # nothing but vLLM says this
    reach: Reach | None = None
    recurs: bool = False  # within one startup

    @property
    def is_routine(self) -> bool:
        return self.sign in (StepKind.REQUEST, StepKind.ANSWER, StepKind.BATCH, StepKind.BATCH_DONE)


def _of_ranks(reach: Reach, label: str, pattern: str, recurs: bool = False) -> StepMarker:
    return StepMarker(StepKind.STARTING, label, pattern, reach=reach, recurs=recurs)


# Uvicorn logs this once for each API server, and later its counterpart, `StepKind.CLOSED`.
SERVER_UP = StepMarker(StepKind.READY, "serving", r"Application startup complete\.", False)

# The first that matches decides.
STEPS = (
    StepMarker(StepKind.LAUNCH, "launching", r"vLLM (?:API )?server version |█ +version \d"),
    StepMarker(StepKind.HEADLESS, "launching", r"^Launching .{1,80} headless m"),
    StepMarker(StepKind.ENGINE, "reading its arguments", r"^non-default args: |^args: Namespace\("),
    StepMarker(StepKind.ENGINE, "starting the engine", r"Initializing an? (?:V[01] )?LLM engine "),
    StepMarker(StepKind.STARTING, "importing vLLM", r"Automatically detected platform "),
    _of_ranks(Reach.RANK, "connecting the ranks", r"^(?:Adjusting )?world_size=\d+ rank=\d"),
    _of_ranks(Reach.WORLD, "setting up NCCL", r"vLLM is using nccl==|Found nccl from library"),
    _of_ranks(Reach.WORLD, "checking peer-to-peer access", r" GPU P2P access cache "),
    _of_ranks(Reach.WORLD, "connecting the ranks", r" is assigned as DP rank "),
    _of_ranks(Reach.WORLD, "loading the model", r"Starting to load model |Loading model from scr"),
    _of_ranks(Reach.WORLD, "loading the weights", r"Loading \w+ checkpoint shards: "),
    _of_ranks(Reach.NODE, "profiling memory", r"Model loading took |Loading model weights took "),
    _of_ranks(
        Reach.WORLD,
        "compiling",
        r"Dynamo bytecode transform time|Compiling a graph for |Starting torch\.compile",
    ),
    _of_ranks(Reach.NODE, "profiling memory", r"torch\.compile (?:takes|took) "),
    _of_ranks(Reach.ENGINE, "setting up the KV cache", r" KV cache size: |# (?:GPU|cuda) blocks: "),
    _of_ranks(Reach.WORLD, "warming up", r"JIT kernel warmup starting"),
    _of_ranks(
        Reach.WORLD,
        "capturing CUDA graphs",
        r"Capturing (?:CUDA graph|cudagraphs|the model)",
        recurs=True,  # memory profiling captures graphs too
    ),
    _of_ranks(Reach.NODE, "warming up", r"Graph capturing finished in "),
    StepMarker(
        StepKind.ENGINE_UP,
        "engine up, no request yet",
        r"init engine \(profile, create kv cache",
        reach=Reach.ENGINE,
    ),
    StepMarker(
        StepKind.OPENING, "opening the HTTP port", r"Starting vLLM (?:API )?server (?:\d+ )?on "
    ),
    StepMarker(StepKind.SCRIPT_READY, "ready for prompts", r"^Supported[_ ]tasks: "),
    SERVER_UP,
    StepMarker(StepKind.READY, "serving", r"Uvicorn running on ", False),
    StepMarker(StepKind.THROUGHPUT, "serving", THROUGHPUT.pattern),
    StepMarker(
        StepKind.ANSWER,
        "serving",
        r'"POST \S*/(?:completions|responses|messages|generate|invocations|embeddings|embed|pooling'
        r'|score|rerank|classify|transcriptions|translations) HTTP/[\d.]+" 200|Finished request \S',
        False,
    ),
    StepMarker(StepKind.REQUEST, "serving", r'"(?:GET|POST) /\S* HTTP/[\d.]+" [24]\d\d', False),
    StepMarker(StepKind.REQUEST, "serving", r"^Added request \S|Avg prompt throughput: "),
    # tqdm rounds 998 of 1000 up to 100%.
    StepMarker(
        StepKind.BATCH_DONE, "generating", r"Processed prompts: +100%(?!\|[^|]*\| (\d+)/(?!\1\b))"
    ),
    StepMarker(
        StepKind.BATCH_DONE, "generating", r"Generated text: |^Throughput: [\d.]+ requests/s", False
    ),
    StepMarker(
        StepKind.BATCH, "generating", r"(?:Processed prompts|Adding requests|Rendering prompts): "
    ),
    # An engine inside an RL trainer has no server. It is woken for each rollout.
    StepMarker(StepKind.BATCH, ROLLOUT, r"^It took [\d.]+ seconds to wake up"),
    StepMarker(StepKind.BATCH_DONE, ROLLOUT, r"^It took [\d.]+ seconds to fall asleep"),
    StepMarker(
        StepKind.BATCH, TRAINING, r"Training Progress: .{0,200}\?it/s\]", False
    ),  # no step yet
    StepMarker(
        StepKind.BATCH_DONE,
        TRAINING,
        r"Training Progress: +\d+%\|[^|]*\| *[1-9]|^\W{0,3}Final validation metrics: "
        r"|^\{'train_runtime': |^step:\d+ - .*? ?timing(?:_s)?/gen:",
        False,
    ),
    StepMarker(StepKind.LET_GO, "stopping", r"^EngineCore exiting\.|EngineCore: exiting busy loop"),
    StepMarker(
        StepKind.STOP,
        "stopping",
        r"Shutting down FastAPI HTTP server|Shutdown initiated \(timeout=|API server: shutdown trig"
        r"|EngineCore: trigger received signal|Received SIG(?:TERM|INT)|Received (?:2|15) signal",
    ),
    StepMarker(
        StepKind.STOP,
        "stopping",
        r"^INFO: +Shutting down$|^KeyboardInterrupt\b|\*\*\* SIGTERM received"
        r"|\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT(?! \S+ DUE TO NODE)",
        False,
    ),
    StepMarker(StepKind.CLOSED, "stopping", r"Application shutdown complete\.", False),
    StepMarker(
        StepKind.WAITING,
        "waiting",
        r" remote core engine proc\(s\) to |No available (?:shared memory broadcast )?block found"
        r"|Waiting for (?:init message|creating a placement group|output from MQLLMEngine)",
    ),
    StepMarker(
        StepKind.TROUBLE,
        "",
        r"^(?:[\w.-]+: )?(?:ERROR|CRITICAL|FATAL|Error|error|fatal): |^\[\d+\][+-]? +Exit \d"
        r"|(?:exited|completed|terminated) with (?:exit )?(?:code|status) (?!0|130|143)\d",
        False,
    ),
)
