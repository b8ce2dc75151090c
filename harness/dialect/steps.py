"""The lines that show how far a server or an offline run has come."""

import re
from enum import Enum, auto
from typing import NamedTuple


class Sign(Enum):
    LAUNCH = auto()  # a new server begins
    ENGINE = auto()  # a new engine does, which in a script can be the second
    STARTING = auto()
    READY = auto()
    SCRIPT_READY = auto()  # if `LLM` says it; a server says the same before it listens
    REQUEST = auto()  # came in; that proves no engine to be working
    ANSWER = auto()
    BATCH = auto()  # an offline batch is under way
    BATCH_DONE = auto()
    STOP = auto()
    WAITING = auto()  # printed at intervals while nothing happens


class Step(NamedTuple):
    sign: Sign
    label: str
    pattern: re.Pattern[str]
    is_vllms_own: bool  # nothing but vLLM says this

    @property
    def is_routine(self) -> bool:
        return self.sign in (Sign.REQUEST, Sign.ANSWER, Sign.BATCH, Sign.BATCH_DONE)


def _step(sign: Sign, label: str, pattern: str, is_vllms_own: bool = True) -> Step:
    return Step(sign, label, re.compile(pattern), is_vllms_own)


# The first that matches decides.
STEPS = (
    _step(Sign.LAUNCH, "launching", r"vLLM (?:API )?server version |█ +version \d"),
    _step(Sign.ENGINE, "reading its arguments", r"^non-default args: |^args: Namespace\("),
    _step(Sign.ENGINE, "starting the engine", r"Initializing an? (?:V[01] )?LLM engine "),
    _step(Sign.STARTING, "importing vLLM", r"Automatically detected platform "),
    _step(Sign.STARTING, "connecting the ranks", r"^(?:Adjusting )?world_size=\d+ rank=\d"),
    _step(Sign.STARTING, "setting up NCCL", r"vLLM is using nccl==|Found nccl from library"),
    _step(Sign.STARTING, "checking peer-to-peer access", r" GPU P2P access cache "),
    _step(Sign.STARTING, "connecting the ranks", r" is assigned as DP rank "),
    _step(Sign.STARTING, "loading the model", r"Starting to load model |Loading model from scr"),
    _step(Sign.STARTING, "loading the weights", r"Loading \w+ checkpoint shards: "),
    _step(Sign.STARTING, "profiling memory", r"Model loading took |Loading model weights took "),
    _step(Sign.STARTING, "compiling", r"Dynamo bytecode transform time|Compiling a graph for "),
    _step(Sign.STARTING, "profiling memory", r"torch\.compile (?:takes|took) "),
    _step(Sign.STARTING, "setting up the KV cache", r" KV cache size: |# (?:GPU|cuda) blocks: "),
    _step(Sign.STARTING, "capturing CUDA graphs", r"Capturing (?:CUDA graph|cudagraphs|the model)"),
    _step(Sign.STARTING, "warming up", r"Graph capturing finished in "),
    _step(Sign.STARTING, "engine up, no request yet", r"init engine \(profile, create kv cache"),
    _step(Sign.STARTING, "opening the HTTP port", r"Starting vLLM (?:API )?server (?:\d+ )?on "),
    _step(Sign.SCRIPT_READY, "ready for prompts", r"^Supported[_ ]tasks: "),
    _step(Sign.READY, "serving", r"Application startup complete\.|Uvicorn running on ", False),
    _step(
        Sign.ANSWER,
        "serving",
        r"generation throughput: (?:[1-9]|0\.[1-9]|0\.0 tokens/s, Running: 0)",
    ),
    _step(Sign.ANSWER, "serving", r'"POST /\S* HTTP/[\d.]+" 200|Finished request \S', False),
    _step(Sign.REQUEST, "serving", r'"(?:GET|POST) /\S* HTTP/[\d.]+" [24]\d\d', False),
    _step(Sign.REQUEST, "serving", r"^Added request \S|Avg prompt throughput: "),
    _step(Sign.BATCH_DONE, "generating", r"Processed prompts: +100%"),
    _step(Sign.BATCH_DONE, "generating", r"Generated text: |^Throughput: [\d.]+ requests/s", False),
    _step(Sign.BATCH, "generating", r"(?:Processed prompts|Adding requests|Rendering prompts): "),
    _step(
        Sign.STOP,
        "stopping",
        r"Shutting down FastAPI HTTP server|Shutdown initiated \(timeout=|API server: shutdown trig"
        r"|EngineCore: trigger received signal|Received SIG(?:TERM|INT)|Received \d+ signal",
    ),
    _step(
        Sign.STOP,
        "stopping",
        r"^INFO: +Shutting down$|^KeyboardInterrupt\b|\*\*\* SIGTERM received"
        r"|\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT",
        False,
    ),
    _step(
        Sign.WAITING,
        "waiting",
        r" remote core engine proc\(s\) to |No available (?:shared memory broadcast )?block found"
        r"|Waiting for (?:init message|creating a placement group|output from MQLLMEngine)",
    ),
)
