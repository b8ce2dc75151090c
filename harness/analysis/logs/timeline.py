"""How far vLLM had come at each line, by its own words, and where it fell silent."""

import heapq
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from harness.analysis.logs.keywords import PatternIndex
from harness.core.compat.markers import ROCM, THROUGHPUT
from harness.core.compat.prefixes import ParsedLine, follows_a_key
from harness.core.compat.steps import ROLLOUT, SERVER_UP, STEPS, TRAINING, StepKind, StepMarker
from harness.core.recording.format import Line

LONG_SILENCE = 120.0
_SILENCES_KEPT = 3
_LONGEST_STOP = 120.0  # a server that still answers after this was not the one being stopped
_LLM_CLASS = re.compile(r"(?:entrypoints/)?llm\.py:")
_PRINTED_PROMPT = re.compile(r"(?:DP rank \d+, )?Prompt: ")  # as vLLM's examples begin their output
_SOURCE_STRING = re.compile(r"""\(f?["']|["'] ?$""")  # some tracebacks quote the logging calls
_BEFORE_THE_PORT = (
    *(StepKind.ENGINE, StepKind.STARTING, StepKind.ENGINE_UP, StepKind.SCRIPT_READY),
    *(StepKind.LET_GO, StepKind.STOP),
)


class Stage(Enum):
    """What vLLM is doing, as far as its log has said. A batch is offline work."""

    UNSEEN = auto()
    STARTUP = auto()
    SERVING = auto()
    BATCH = auto()
    BATCH_DONE = auto()
    STOPPING = auto()


class Stall(NamedTuple):
    """The line at which an engine first reported requests and no tokens."""

    order: int
    line: Line
    unanswered: int  # the requests that ran then, less the answers since


@dataclass(eq=False)
class ServerStart:
    """One start of a server or an engine. A log can hold several."""

    has_started: bool = False
    has_served: bool = False
    is_server: bool = False
    has_server_lines: bool = False  # so its start is finished only once it listens
    was_let_go: bool = False  # by a script that had no more use for it
    was_interrupted: bool = False  # by Ctrl-C
    engine_up: Line | None = None
    next_start: Line | None = None  # after its stop, and before the next server names itself
    open_batches: set[tuple[int, str]] = field(default_factory=set)  # by node and step
    busy_engines: set[str | None] = field(default_factory=set)
    stalls: dict[str | None, Stall] = field(default_factory=dict)  # by engine
    # Each is a position in the order of reading, or 0 for never.
    last_progress: int = 0
    last_answer: int = 0
    last_tokens: int = 0
    came_up: int = 0
    # The silence after which somebody stopped it, with its start or its work unfinished.
    given_up: "Silence | None" = None


class Moment(NamedTuple):
    """Where in the log something happened: the line's position, the stage and the server."""

    order: int
    stage: Stage
    server: ServerStart


@dataclass(order=True)
class Silence:
    """A long time without a line, and the last step before it."""

    seconds: float
    after: Line = field(compare=False)
    step: str | None = field(compare=False)


@cache
def step_index() -> PatternIndex:
    return PatternIndex([step.pattern for step in STEPS])


class Timeline:
    """Follows vLLM's startup, work and shutdown through its log."""

    def __init__(self, label_of: Callable[[int], str] = lambda _: "") -> None:
        """Where containers or tasks share a log, a node's label says which one it is."""
        self.stage = Stage.UNSEEN
        self.server = ServerStart()
        self.order = self.last_progress = 0
        self.last_step: tuple[str, Line] | None = None
        self.last_error: tuple[Line, str] | None = None  # no finding, and no progress after it
        self.unopened: dict[int, Line] = {}  # by node, a launch that has not got to its port
        self.unclosed: dict[int, list[Line]] = {}  # by node, servers that have not finished a stop
        self.latest = 0.0
        self.first_vllm_line = 0  # the position of the first line that is surely vLLM's
        self.is_rocm = False
        self._label_of = label_of
        self._vllms_labels = {""}
        self._has_headless_node = self._has_launched = False
        self._explained_site: str | None = None
        self._stopped_at = math.inf
        self._silences: list[Silence] = []
        self._ended: Silence | None = None  # the latest, if nothing has got done since
        self._unexplained: Silence | None = None
        self._is_waiting = False
        self._last_logged: Line | None = None
        self._cut_short: Line | None = None  # the last before a stop that has no stamp yet
        self._last_line: Line | None = None

    @property
    def now(self) -> Moment:
        return Moment(self.order, self.stage, self.server)

    @property
    def is_vllm(self) -> bool:
        return self.first_vllm_line > 0

    @property
    def is_headless(self) -> bool:
        return self._has_headless_node and not (self._has_launched or self.server.has_started)

    def is_vllms(self, node: int) -> bool:
        """False for a container or a task that only shares vLLM's log."""
        return self._label_of(node) in self._vllms_labels

    def feed(self, line: Line, parsed: ParsedLine) -> StepMarker | None:
        """Returns the step that the line shows."""
        self.order += 1
        step = step_in(parsed)
        if not self.first_vllm_line and (parsed.site or (step and step.is_vllms_own)):
            self.first_vllm_line = self.order
        self.latest = max(self.latest, line.time)
        if parsed.site or parsed.name or (step and step.is_vllms_own):
            self._vllms_labels.add(self._label_of(line.node))
        elif step and not self.is_vllms(line.node):
            return None  # another service's web server
        if parsed.level == "INFO" and not self.is_rocm:
            is_platforms = step is not None and step.sign in (StepKind.ENGINE, StepKind.STARTING)
            self.is_rocm = (parsed.site or "").startswith(("rocm.py", "platforms/rocm.py")) or bool(
                is_platforms and ROCM.search(parsed.message, 0, 100)
            )
        if step and step.sign is StepKind.WAITING:
            self._is_waiting = True
        else:
            self._note_silence(line, step)
            self._last_logged = (
                line if parsed.level or (step and step.is_routine) else self._last_logged
            )
        if parsed.level in ("ERROR", "CRITICAL") or (step and step.sign is StepKind.TROUBLE):
            is_new = self.last_error is None and (parsed.site or "") != self._explained_site
            if is_new and self.stage is not Stage.STOPPING:
                self.last_error = (line, parsed.message)
        elif step and step.sign is StepKind.CLOSED:
            del self.unclosed.get(line.node, [])[-1:]
        elif step and step.sign is not StepKind.WAITING:
            self._advance(step, self._sign_of(step, line, parsed), line)
            self.server.has_server_lines |= step.sign in (
                StepKind.LAUNCH,
                StepKind.HEADLESS,
                StepKind.OPENING,
            )
        return step

    def note_finding(self, line: Line, parsed: ParsedLine) -> None:
        """Takes note of an error, which explains an ERROR line or a silence just before it."""
        if parsed.site and parsed.level in ("ERROR", "CRITICAL"):
            self.last_error, self._explained_site = None, parsed.site
        elif self.last_error and line.number - self.last_error[0].number <= 1:
            self.last_error = None  # it was this finding's heading
        silence, self._unexplained = self._unexplained, None
        if silence and line.time <= silence.after.time + silence.seconds + 1:
            self._keep(silence)

    def silences(self) -> list[Silence]:
        silences = list(self._silences)
        if self._last_line and (seconds := self.latest - self._last_line.time) >= LONG_SILENCE:
            silences.append(Silence(seconds, self._last_line, self._label))
        return sorted(heapq.nlargest(_SILENCES_KEPT, silences), key=lambda gap: gap.after.time)

    @property
    def _label(self) -> str | None:
        return self.last_step[0] if self.last_step else None

    @property
    def _is_idle(self) -> bool:
        """Whether the engine has nothing to do, so that it may be silent for hours."""
        server = self.server
        if self._is_waiting or self.stage is Stage.UNSEEN:
            return False
        if self.stage is Stage.STARTUP:
            return server.engine_up is not None and not server.has_server_lines
        return not (server.busy_engines or any(step != TRAINING for _, step in server.open_batches))

    def _note_silence(self, line: Line, step: StepMarker | None) -> None:
        """Notes the silence that a line ends, if there was one."""
        last = self._last_line
        if last and line.time < last.time:  # Ray, for one, prints some lines late
            return
        if self._cut_short and line.time > self._cut_short.time:
            # Ctrl-C has no stamp, so the next line that has one tells when it came.
            if (seconds := line.time - self._cut_short.time) >= LONG_SILENCE:
                self.server.given_up = Silence(seconds, self._cut_short, self._label)
            self._cut_short = None
        is_long = last and last.time and line.time - last.time >= LONG_SILENCE
        if last and is_long and not (self._is_idle or (step and step.sign is StepKind.LAUNCH)):
            self._ended = Silence(line.time - last.time, last, self._label)
            if self.stage is Stage.STARTUP:
                self._keep(self._ended)
            else:  # reported only if an error ends it
                self._unexplained = self._ended
        if last is None or line.time > last.time:
            self._is_waiting = False
        self._last_line = line

    def _keep(self, silence: Silence) -> None:
        self._silences = heapq.nlargest(_SILENCES_KEPT, [*self._silences, silence])

    def _sign_of(self, step: StepMarker, line: Line, parsed: ParsedLine) -> StepKind:
        """Returns what a step means here, and notes what it says of its own node or engine."""
        self._has_headless_node |= step.sign is StepKind.HEADLESS
        if step.sign is StepKind.LAUNCH:
            self.unopened[line.node], self._has_launched = line, True
        elif step.sign not in _BEFORE_THE_PORT:
            self.unopened.pop(line.node, None)
        if step is SERVER_UP:
            self.unclosed.setdefault(line.node, []).append(line)
        server = self.server
        server.has_server_lines |= (parsed.name or "").lower().startswith("apiserver")
        server.was_interrupted |= (
            step.sign is StepKind.STOP and "KeyboardInterrupt" in parsed.message
        )
        if step.sign is StepKind.ENGINE_UP:
            server.engine_up = line
        if step.sign is StepKind.ANSWER:
            for engine, stall in server.stalls.items():
                server.stalls[engine] = stall._replace(unanswered=stall.unanswered - 1)
        # A trainer first sends its engine to sleep before it has asked anything of it.
        is_unused = (
            step.sign is StepKind.BATCH_DONE and step.label == ROLLOUT and not server.has_started
        )
        if is_unused or step.sign in (StepKind.HEADLESS, StepKind.OPENING, StepKind.ENGINE_UP):
            return StepKind.STARTING
        if step.sign is not StepKind.THROUGHPUT or not (rates := THROUGHPUT.search(parsed.message)):
            return step.sign
        has_tokens = bool((rates["prompt"] + rates["generated"]).strip("0."))
        running = int(rates["running"][:9])
        (server.busy_engines.add if running else server.busy_engines.discard)(rates["engine"])
        # Requests that only wait, as for blocks that never arrive, are as stuck as running ones.
        running = running or int((rates["waiting"] or "0")[:9])
        if has_tokens or not running:
            server.stalls.pop(rates["engine"], None)
        else:
            server.stalls.setdefault(rates["engine"], Stall(self.order, line, running))
        if has_tokens:
            server.last_tokens = self.order
        return StepKind.ANSWER if has_tokens else StepKind.REQUEST

    def _advance(self, step: StepMarker, sign: StepKind, line: Line) -> None:
        """Moves to the stage that a step shows."""
        is_starting = self.stage in (Stage.UNSEEN, Stage.STARTUP)
        if sign is StepKind.LET_GO:
            server, up = self.server, self.server.engine_up
            is_prompt = up is not None and line.time - up.time < LONG_SILENCE
            server.was_let_go |= is_prompt and not server.has_server_lines
            return
        if sign is StepKind.STOP:
            if self.stage not in (Stage.UNSEEN, Stage.STOPPING) and not self._is_idle:
                self.server.given_up = self._ended
                self._cut_short = None if self._ended else self._last_logged
            self._stopped_at = min(self._stopped_at, line.time)
            self.stage = Stage.STOPPING
            return
        if sign is StepKind.LAUNCH or (sign is StepKind.ENGINE and not is_starting):
            self.server, self._stopped_at, self._cut_short = ServerStart(), math.inf, None
        elif sign is StepKind.STARTING and not is_starting:
            if self.stage is Stage.STOPPING and self.server.has_started:
                self.server.next_start = self.server.next_start or line
            return
        elif self.stage is Stage.STOPPING:
            if sign is not StepKind.READY and line.time < self._stopped_at + _LONGEST_STOP:
                return
            self._stopped_at = math.inf

        server = self.server
        if sign in (StepKind.LAUNCH, StepKind.ENGINE, StepKind.STARTING):
            self.stage = Stage.STARTUP
        elif sign in (StepKind.SCRIPT_READY, StepKind.BATCH, StepKind.BATCH_DONE):
            if server.is_server:  # a client that shares the server's log
                return
            batch = (line.node, "generating" if sign is StepKind.SCRIPT_READY else step.label)
            (server.open_batches.add if sign is StepKind.BATCH else server.open_batches.discard)(
                batch
            )
            # A trainer may leave its engine awake.
            if (sign, step.label) == (StepKind.BATCH_DONE, TRAINING):
                server.open_batches -= {(node, ROLLOUT) for node, _ in server.open_batches}
            self.stage = Stage.BATCH if server.open_batches else Stage.BATCH_DONE
        else:
            # Offline runs log their throughput too.
            server.is_server |= not step.is_vllms_own
            if self.stage is not Stage.BATCH_DONE or server.is_server:
                self.stage = Stage.BATCH if server.open_batches else Stage.SERVING
        server.has_started |= self.stage is not Stage.STARTUP
        if sign in (StepKind.ANSWER, StepKind.BATCH_DONE):
            server.last_answer, server.has_served = self.order, True
        if sign in (StepKind.READY, StepKind.SCRIPT_READY):
            server.came_up = server.came_up or self.order
        if sign is not StepKind.REQUEST or is_starting:
            server.last_progress = self.last_progress = self.order
            self.last_error = self._ended = None
        self.last_step = (step.label, line)


def step_in(parsed: ParsedLine) -> StepMarker | None:
    message = parsed.message
    for index, found in step_index().matches(message):
        step = STEPS[index]
        if step.sign is StepKind.SCRIPT_READY and not _LLM_CLASS.match(parsed.site or ""):
            return None
        if step.sign is StepKind.TROUBLE and parsed.level:  # the logger's own level decides
            return None
        if step.sign is StepKind.BATCH_DONE and _PRINTED_PROMPT.match(message):
            return step
        start = found.start()
        if not (
            start and (follows_a_key(message, start) or _SOURCE_STRING.search(message, 0, start))
        ):
            return step
    return None
