"""Putting tracebacks back together, as Python, IPython, pytest and rich print them."""

import re
from collections import deque
from collections.abc import Callable
from enum import Enum, auto

from harness.analysis.logs.findings import Finding, FindingForm, FindingList
from harness.analysis.logs.rules import RuleBook, RuleRole
from harness.core.compat import markers
from harness.core.kinds import OF_A_KERNEL, Kind
from harness.core.recording.format import Line
from harness.core.text import remembering, shorten

# How many lines can come between two lines of one error.
REACH = 40
# A process can pause this long within an error, as when it looks up a stack's symbols.
_PAUSE_SECONDS = 10

HEADER = re.compile(r"Traceback \(most recent call last\):?[\s─╮]*$")
CHAIN = re.compile(r"\s*(?:During handling of the above exception|The above exception was the dir)")
# What Python says about the traceback that comes next.
PREAMBLE = re.compile(
    r"(?:\^C)?(?:Process (?P<process>[\w-]{1,60}):$|(?P<thread>Exception in thread "
    r"|Exception ignored (?:in thread started by|(?:on|while) calling ctypes callback))"
    r"|(?P<ignored>Exception ignored ))"
)
GROUP_MARGIN = re.compile(r" *[+|](?: |$)| *\+-[-+]+ (?:\d+ -+)?$")

_FRAME = re.compile(
    r'[\s|]*(?:E +)?File "(?P<path>[^"]{0,500})", line \d+(?:,? in (?P<function><\w+>|[\w.:]+))?'
    r"|File (?P<ipython_path>\S{1,500}):\d+, in (?P<ipython><\w+>|[\w.]+)"
    r"|(?:│ )?(?P<short_path>[\w./~-]{1,500}\.py)(?::\d+:?)? in (?P<short><\w+>|\w+)"
)
_INSTALL_FOLDER = re.compile(r".*(?:(?:site|dist)-packages|/lib/python[\d.]+)/")

_DOTTED = r"(?:(?:[A-Za-z_]\w{0,60}|<locals>)\.){0,12}"
# A name that only an exception has, and one that could also be a word of another line.
PLAIN_EXCEPTION = re.compile(
    rf"(?:E +|\^C)?(?P<text>{_DOTTED}(?:(?:[A-Za-z_]\w{{0,60}})?(?:Error|Exception)(?:\(\w+\))?"
    r"|KeyboardInterrupt|SystemExit|ExceptionGroup)(?::(?: .*)?)?)$"
)
ANY_EXCEPTION = re.compile(
    r"(?P<text>(?!Warning|Note|Killed|Terminated|Aborted|\w*Warning:)"
    rf"(?:{_DOTTED}_?[a-z]{{0,20}}[A-Z][A-Z]?[a-z]\w{{0,60}}|{_DOTTED}\w+\.(?:timeout|[A-Z]\w+)"
    rf"|{_DOTTED}\w{{0,60}}(?:error|exception)|{_DOTTED}\w+\.(?!(?:py|cpp|cc|cu|h|sh):)\w+(?=: ))"
    r"(?::(?: .*)?)?)$"
)
OTHER_SPEAKER = re.compile(r"[A-Z]+:\s|.{0,200}?(?:\] NCCL INFO |%\||:\d+: \w+Warning: )")
NATIVE_DETAIL = re.compile(
    r"\s|$|frame #|Exception raised|(?:Current )?[Tt]hread |Stack \(|PC: @|File \"|what\(\):"
    r"|=+ backtrace|terminate called"
)
PANIC = re.compile(r"thread '.* panicked at \S+:$")  # Rust gives the reason on the next line
OWN_THREAD = re.compile(r"Current thread |Stack \(most recent")
# Every CUDA error of torch's ends with these.
CUDA_HINT = re.compile(
    r"CUDA kernel errors might|For debugging consider|Compile with |Search for `"
)

LONGEST_LINE = 1000
_STACK_LINES = 6
_MESSAGE_LINES = 6
_OUTER_FRAMES, _MOST_FRAMES = 40, 120
_MOST_INTERLEAVED = 64
_ENTRY_POINT = re.compile(r":(?:<module>|_bootstrap|_run_module_as_main)$")
_CONTINUED = re.compile(r"(?::|raised:|validation errors? for \w+)$")

Begin = Callable[[str, FindingForm], Finding]


class LinePosition:
    """Tells whether two lines of one process are close enough to be parts of one error.

    It counts lines on a scale that other ranks' output cannot stretch.
    """

    def __init__(self) -> None:
        self.place = 0
        self._previous: Line | None = None

    def advance(self, line: Line) -> None:
        previous, self._previous = self._previous, line
        if previous is None:
            return
        gap = line.number - previous.number
        # A log file has neither writers nor exact times, so there every line counts.
        is_one_burst = line.pid != 0 and line.time - previous.time <= _PAUSE_SECONDS
        self.place += min(gap, 1) if is_one_burst else gap

    def is_near(self, place: int) -> bool:
        return self.place - place <= REACH


@remembering
def parse_frame(text: str) -> str | None:
    """Returns a frame as `path:function`, without the folder that its package is installed in."""
    found = _FRAME.match(text)
    if found is None:
        return None
    path = found["path"] or found["ipython_path"] or found["short_path"] or ""
    function = found["function"] or found["short"] or (found["ipython"] or "").rpartition(".")[2]
    if folder := _INSTALL_FOLDER.match(path):
        path = path[folder.end() :]
    return f"{path}:{function}"


class _Reading(Enum):
    """The part of a traceback that is being read."""

    NOTHING = auto()
    STACK = auto()
    MESSAGE = auto()


class TracebackReader:
    """Reads the tracebacks in a process's raw output, or in that of one of its logging calls.

    Processes without a prefix share a reader, so several tracebacks can be open at once.
    """

    def __init__(self, rules: RuleBook, findings: FindingList, reach: LinePosition) -> None:
        self.latest: Finding | None = None
        self.is_group = False
        self._rules = rules
        self._findings = findings
        self._reach = reach
        self._reading = _Reading.NOTHING
        self._waiting: deque[Finding] = deque()  # for their exceptions
        self._frames: list[str] = []
        self._rows: list[tuple[int, str]] = []
        self._margin = ""  # of a traceback that is indented as a whole
        self._message: list[str] = []
        self._earlier_link: Finding | None = None
        self._follows_frame = self._is_relayed = self._is_from = False
        self._last_place = 0

    @property
    def is_interleaved(self) -> bool:
        return len(self._waiting) > 1

    @property
    def is_in_stack(self) -> bool:
        return self._reading is _Reading.STACK and self._reach.is_near(self._last_place)

    @property
    def is_excused(self) -> bool:
        return self._reading is _Reading.MESSAGE and bool(self.latest and self.latest.is_excused)

    def end_message(self) -> None:
        if self._reading is _Reading.MESSAGE:
            self._reading = _Reading.STACK if self._waiting else _Reading.NOTHING

    def begin(self, finding: Finding) -> None:
        if not self._waiting:
            self._begin_stack()
        elif len(self._waiting) == _MOST_INTERLEAVED:
            self._findings.close(self._waiting.popleft())
        self._waiting.append(finding)
        self._last_place = self._reach.place

    def chain(self, is_from: bool) -> None:
        """Links the next exception to the last. With `is_from`, it only rewords that one."""
        if self.latest and not self._waiting:
            self._is_from = is_from
            self._earlier_link, self._reading = self.latest, _Reading.NOTHING

    def read_frame(self, frame: str, number: int, text: str) -> None:
        is_stale = not self._waiting and not self._reach.is_near(self._last_place)
        if self._reading is not _Reading.STACK or is_stale:
            self._begin_stack()
            # Ray heads the later links of a remote chain with the task's name.
            self._is_relayed |= bool(self._earlier_link and self._earlier_link.is_relayed)
        if not self._frames:
            self._margin = text[2 : len(text) - len(text.lstrip())]
        # Ranks that fail alike print the same frames, so the last new one is the innermost.
        if not (self.is_interleaved and frame in self._frames):
            if len(self._frames) == _MOST_FRAMES:
                del self._frames[_OUTER_FRAMES]
            self._frames.append(frame)
        self._add_row(number, text)
        self._follows_frame, self._last_place = True, self._reach.place

    def read_exception(self, number: int, text: str, begin: Begin) -> bool:
        """Whether the line is the exception that a stack leads to."""
        is_near = self._reach.is_near(self._last_place)
        if not (self._waiting or (self._reading is _Reading.STACK and is_near)):
            return False
        text = text.removeprefix(self._margin)
        found = PLAIN_EXCEPTION.match(text.lstrip() if self._is_relayed else text)
        if not found and self._waiting and self._frames and is_near:
            # Without its indentation, a line of source can look like an exception's name.
            is_indented = bool(self._rows) and self._rows[-1][1].startswith(" ")
            if is_indented or not self._follows_frame:
                found = ANY_EXCEPTION.match(text)
        if not found:
            return False
        finding = self._waiting.popleft() if self._waiting else begin("", FindingForm.TRACEBACK)
        finding.form = FindingForm.TRACEBACK
        self._fill_in(finding, number, found["text"])
        return True

    def read_bare_exception(self, number: int, text: str, begin: Begin) -> bool:
        found = PLAIN_EXCEPTION.match(text)
        if not found or ": " not in text or text.startswith("Error"):
            return False
        self._begin_stack()
        self._fill_in(begin("", FindingForm.BARE), number, found["text"])
        return True

    def read_other(self, number: int, text: str) -> bool:
        """Whether the line is more of a stack's source, or of an exception's message."""
        is_near = self._reach.is_near(self._last_place)
        if self._reading is _Reading.MESSAGE and self.latest:
            if text and is_near and not OTHER_SPEAKER.match(text):
                if len(self._message) < _MESSAGE_LINES and not CUDA_HINT.match(text):
                    self._read_message(self.latest, number, text)
                return True
            self.end_message()
        elif self._reading is _Reading.STACK and is_near and self._follows_frame:
            self._add_row(number, text)
            self._follows_frame = False
            return True
        return False

    def close(self) -> None:
        for finding in (self.latest, self._earlier_link, *self._waiting):
            if finding:
                self._findings.close(finding)

    def _add_row(self, number: int, text: str) -> None:
        self._rows.append((number, shorten(text, LONGEST_LINE)))
        del self._rows[:-_STACK_LINES]
        if len(self._waiting) == 1:  # its exception may never come
            cut_off = self._waiting[0]
            cut_off.frames, cut_off.excerpt, cut_off.line = self._frames, self._rows, number

    def _begin_stack(self) -> None:
        # Ray and vLLM print another process's stack as the message of their own exception.
        latest = self.latest if self._reading is _Reading.MESSAGE else None
        self._is_relayed = bool(latest and latest.message.startswith("ray."))
        self._reading, self._frames, self._rows = _Reading.STACK, [], []

    def _fill_in(self, finding: Finding, number: int, text: str) -> None:
        previous, earlier, self._earlier_link = self.latest, self._earlier_link, None
        finding.line, finding.message = number, shorten(text.rstrip(": "), LONGEST_LINE)
        finding.frames, finding.excerpt = list(self._frames), list(self._rows)
        finding.is_relayed = self._is_relayed
        if self._is_relayed and previous and not earlier:  # it is what the caller died of
            finding.frames = (previous.frames[:_OUTER_FRAMES] + finding.frames)[-_MOST_FRAMES:]
            finding.is_fatal |= previous.is_fatal
        if self._frames and not finding.is_logged and _ENTRY_POINT.search(self._frames[0]):
            finding.is_uncaught = True
        finding.is_relayed |= markers.RELAY.match(finding.message) is not None
        self.latest, self._reading, self._message = finding, _Reading.MESSAGE, []
        self._read_message(finding, number, text)
        if earlier:
            self._fold_chain(earlier, finding)
        if previous and previous is not self.latest:
            self._findings.close(previous)

    def _read_message(self, finding: Finding, number: int, text: str) -> None:
        row = shorten(text, LONGEST_LINE)
        if len(self._message) == 1 and _CONTINUED.search(self._message[0]):
            finding.message = f"{finding.message}: {row.partition(' [type=')[0].strip()}"
        finding.excerpt.append((number, row))
        self._message.append(row if self._message else text)
        self._last_place = self._reach.place
        # A line that decides by itself needs no second opinion from the lines after it.
        if finding.rule and finding.rule.scope == "line":
            return
        if match := self._rules.for_exception("\n".join(self._message), finding.stack):
            finding.classify(match)

    def _fold_chain(self, earlier: Finding, later: Finding) -> None:
        """Makes one finding of a chain: its last link, unless an earlier one says more."""
        is_own_error = not self._is_from and earlier.passes_through_vllm and not earlier.is_excused
        if is_own_error and later.is_excused:
            keeps_earlier = True
        elif later.kind is Kind.COMPILE_ERROR and earlier.rule is None:
            earlier.rule = later.rule  # a compiler's error only points at what went wrong in it
            keeps_earlier = True
        elif _weight(earlier) == _weight(later):
            # Where rules know both as one kind of failure, the later only words it anew.
            is_reworded = _weight(later) >= 4 and earlier.kind is later.kind
            # But ninja's output is in the later, and so is what a model's path should have held.
            is_reworded &= later.kind not in (Kind.COMPILE_ERROR, Kind.MODEL_LOAD)
            keeps_earlier = is_reworded or _repeats(later, earlier)
        else:
            keeps_earlier = _weight(earlier) > _weight(later)
        kept, folded = (earlier, later) if keeps_earlier else (later, earlier)
        kept.time, kept.moment = earlier.time, earlier.moment
        for flag in ("is_fatal", "is_uncaught", "is_in_thread", "is_ignored"):
            setattr(kept, flag, getattr(kept, flag) or getattr(folded, flag))
        kept.is_handled &= not kept.is_fatal
        kept.process_name = earlier.process_name
        # The later stack is the outer part of the earlier one, and tells the phase.
        if keeps_earlier:
            kept.frames = (later.frames[:_OUTER_FRAMES] + earlier.frames)[-_MOST_FRAMES:]
            self.latest, self._reading = kept, _Reading.NOTHING
            if not kept.rule and (match := self._rules.for_exception(kept.message, kept.stack)):
                kept.classify(match)
        else:
            links = [*earlier.earlier_links, (earlier.line, earlier.message)]
            kept.earlier_links = links[:_STACK_LINES]
            # A function that catches one exception and raises another only rewords it.
            is_reworded = earlier.frames[:1] == later.frames[-1:]
            is_hidden = is_own_error and (earlier.message.startswith("Assert") or not is_reworded)
            hidden = [earlier.message] if is_hidden and not earlier.is_consequence else []
            kept.hidden_links = [*earlier.hidden_links, *hidden][:_STACK_LINES]
        self._findings.discard(folded)


def _weight(link: Finding) -> int:
    """Ranks the links of a chain: the higher the number, the more one says about the cause."""
    rule = link.rule
    if rule is None:
        return 2
    if rule.role in (RuleRole.NOTE, RuleRole.CONSEQUENCE) and rule.stack is None:
        # An error in the handler of a lost connection is as much a consequence as the loss.
        return 1 if rule.role is RuleRole.NOTE or rule.fatal else 3
    if rule.kind in OF_A_KERNEL:
        return 6
    return 2 if rule.stack or rule.kind is Kind.PYTHON_EXCEPTION else 4 + (rule.scope == "line")


def _repeats(later: Finding, earlier: Finding) -> bool:
    words = earlier.message.partition(": ")[2]
    return len(words) > 10 and words in later.message
