"""The lines that show how far a server or an offline run has come."""

from enum import Enum, auto
from typing import NamedTuple

from harness.dialect.markers import THROUGHPUT


class Sign(Enum):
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
    WAITING = auto()  # printed at intervals while nothing happens
    TROUBLE = auto()  # something other than vLLM's logger reports an error


TRAINING, ROLLOUT = "training", "a rollout"  # the labels of a trainer's batches


class Step(NamedTuple):
    sign: Sign
    label: str
    pattern: str
    is_vllms_own: bool = True  # nothing but vLLM says this

    @property
    def is_routine(self) -> bool:
        return self.sign in (Sign.REQUEST, Sign.ANSWER, Sign.BATCH, Sign.BATCH_DONE)


# The first that matches decides.
STEPS = (
    Step(Sign.LAUNCH, "launching", r"vLLM (?:API )?server version |█ +version \d"),
    Step(Sign.HEADLESS, "launching", r"^Launching .{1,80} headless m"),
    Step(Sign.ENGINE, "reading its arguments", r"^non-default args: |^args: Namespace\("),
    Step(Sign.ENGINE, "starting the engine", r"Initializing an? (?:V[01] )?LLM engine "),
    Step(Sign.STARTING, "importing vLLM", r"Automatically detected platform "),
    Step(Sign.STARTING, "connecting the ranks", r"^(?:Adjusting )?world_size=\d+ rank=\d"),
    Step(Sign.STARTING, "setting up NCCL", r"vLLM is using nccl==|Found nccl from library"),
    Step(Sign.STARTING, "checking peer-to-peer access", r" GPU P2P access cache "),
    Step(Sign.STARTING, "connecting the ranks", r" is assigned as DP rank "),
    Step(Sign.STARTING, "loading the model", r"Starting to load model |Loading model from scr"),
    Step(Sign.STARTING, "loading the weights", r"Loading \w+ checkpoint shards: "),
    Step(Sign.STARTING, "profiling memory", r"Model loading took |Loading model weights took "),
    Step(Sign.STARTING, "compiling", r"Dynamo bytecode transform time|Compiling a graph for "),
    Step(Sign.STARTING, "profiling memory", r"torch\.compile (?:takes|took) "),
    Step(Sign.STARTING, "setting up the KV cache", r" KV cache size: |# (?:GPU|cuda) blocks: "),
    Step(Sign.STARTING, "capturing CUDA graphs", r"Capturing (?:CUDA graph|cudagraphs|the model)"),
    Step(Sign.STARTING, "warming up", r"Graph capturing finished in "),
    Step(Sign.ENGINE_UP, "engine up, no request yet", r"init engine \(profile, create kv cache"),
    Step(Sign.OPENING, "opening the HTTP port", r"Starting vLLM (?:API )?server (?:\d+ )?on "),
    Step(Sign.SCRIPT_READY, "ready for prompts", r"^Supported[_ ]tasks: "),
    Step(Sign.READY, "serving", r"Application startup complete\.|Uvicorn running on ", False),
    Step(Sign.THROUGHPUT, "serving", THROUGHPUT.pattern),
    Step(
        Sign.ANSWER,
        "serving",
        r'"POST \S*/(?:completions|responses|messages|generate|invocations|embeddings|embed|pooling'
        r'|score|rerank|classify|transcriptions|translations) HTTP/[\d.]+" 200|Finished request \S',
        False,
    ),
    Step(Sign.REQUEST, "serving", r'"(?:GET|POST) /\S* HTTP/[\d.]+" [24]\d\d', False),
    Step(Sign.REQUEST, "serving", r"^Added request \S|Avg prompt throughput: "),
    # tqdm rounds 998 of 1000 up to 100%.
    Step(Sign.BATCH_DONE, "generating", r"Processed prompts: +100%(?!\|[^|]*\| (\d+)/(?!\1\b))"),
    Step(Sign.BATCH_DONE, "generating", r"Generated text: |^Throughput: [\d.]+ requests/s", False),
    Step(Sign.BATCH, "generating", r"(?:Processed prompts|Adding requests|Rendering prompts): "),
    # An engine inside an RL trainer has no server. It is woken for each rollout.
    Step(Sign.BATCH, ROLLOUT, r"^It took [\d.]+ seconds to wake up"),
    Step(Sign.BATCH_DONE, ROLLOUT, r"^It took [\d.]+ seconds to fall asleep"),
    Step(Sign.BATCH, TRAINING, r"Training Progress: .{0,200}\?it/s\]", False),  # no step yet
    Step(
        Sign.BATCH_DONE,
        TRAINING,
        r"Training Progress: +\d+%\|[^|]*\| *[1-9]|^\W{0,3}Final validation metrics: "
        r"|^\{'train_runtime': |^step:\d+ - .*? ?timing(?:_s)?/gen:",
        False,
    ),
    Step(Sign.LET_GO, "stopping", r"^EngineCore exiting\.|EngineCore: exiting busy loop"),
    Step(
        Sign.STOP,
        "stopping",
        r"Shutting down FastAPI HTTP server|Shutdown initiated \(timeout=|API server: shutdown trig"
        r"|EngineCore: trigger received signal|Received SIG(?:TERM|INT)|Received (?:2|15) signal",
    ),
    Step(
        Sign.STOP,
        "stopping",
        r"^INFO: +Shutting down$|^KeyboardInterrupt\b|\*\*\* SIGTERM received"
        r"|\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT(?! \S+ DUE TO NODE)",
        False,
    ),
    Step(
        Sign.WAITING,
        "waiting",
        r" remote core engine proc\(s\) to |No available (?:shared memory broadcast )?block found"
        r"|Waiting for (?:init message|creating a placement group|output from MQLLMEngine)",
    ),
    Step(
        Sign.TROUBLE,
        "",
        r"^(?:[\w.-]+: )?(?:ERROR|CRITICAL|FATAL|Error|error|fatal): |^\[\d+\][+-]? +Exit \d"
        r"|(?:exited|completed|terminated) with (?:exit )?(?:code|status) (?!0|130|143)\d",
        False,
    ),
)
