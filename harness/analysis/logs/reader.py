"""Finding the errors in one process's lines: by rule, in tracebacks and in native stacks."""

import re

from harness.analysis.logs import tracebacks
from harness.analysis.logs.findings import Finding, FindingForm, FindingList
from harness.analysis.logs.roster import Process
from harness.analysis.logs.rules import Match, RuleBook, RuleRole
from harness.analysis.logs.timeline import Timeline
from harness.analysis.logs.tracebacks import LONGEST_LINE, LinePosition, TracebackReader
from harness.core.compat import markers
from harness.core.compat.prefixes import ParsedLine, is_quoted, level_of
from harness.core.kinds import Kind
from harness.core.recording.format import Line
from harness.core.text import shorten

_BELOW_ERROR = ("DEBUG", "INFO", "WARNING")
_UNLOGGED_WARNING = re.compile(r"NCCL (?:WARN|INFO)|Warning: |\bWARN(?:ING)?\b")
_MAY_BE_ERROR = re.compile(r"ERROR|CRITICAL|FATAL|rror[:\]]|atal[:\]]|ritical\]")
_ONE_RECORD = 1.0  # seconds, between two lines of one logging call
_NATIVE_LINES, _NATIVE_FRAMES = 7, 40
_MOST_TRACEBACK_READERS = 64


class FindingReader:
    """Turns the lines of one process into findings."""

    def __init__(
        self, process: Process, rules: RuleBook, findings: FindingList, timeline: Timeline
    ) -> None:
        self.has_fatal = False
        self._process = process
        self._rules = rules
        self._findings = findings
        self._timeline = timeline
        self._reach = LinePosition()
        self._traceback_readers: dict[tuple[str | None, str | None], TracebackReader] = {}
        self._announced: Finding | None = None
        self._preamble: re.Match[str] | None = None
        self._native: Finding | None = None
        self._native_place = 0
        self._is_own_thread = False
        self._plain: Finding | None = None  # until it is known not to head a traceback
        self._continues = False  # the line may be of the same logging call as the one before
        self._has_heading = False  # that call began with words, and not within a stack
        self._previous: tuple[str | None, str | None, float] | None = None

    def feed(self, line: Line, parsed: ParsedLine) -> None:
        self._line, self._parsed = line, parsed
        self._reach.advance(line)
        text = parsed.message.rstrip()
        traceback = self._traceback_readers.get((parsed.level, parsed.site))
        previous, self._previous = self._previous, (parsed.level, parsed.site, line.time)
        self._continues = previous is not None and previous[:2] == self._previous[:2]
        self._continues &= previous is not None and line.time - previous[2] <= _ONE_RECORD
        if not self._continues:
            self._has_heading = text[:1].isalpha() and not text.startswith('File "')
            if traceback and parsed.site:
                traceback.end_message()
        if traceback and traceback.is_group and (margin := tracebacks.GROUP_MARGIN.match(text)):
            text = text[margin.end() :]
        if self._plain and text:
            self._settle_plain(self._plain, text)
        match = self._rules.for_line(text)
        if self._native and self._read_native(self._native, text, match):
            return
        if self._read_python(traceback, text, match):
            return
        if match and (match.rule.scope == "line" or (match := self._as_error(text, match))):
            self._begin_by_rule(text, match)
        elif text and not (traceback and traceback.is_in_stack and text[0].isspace()):
            self._read_plain(text)

    def _read_python(
        self, traceback: TracebackReader | None, text: str, match: Match | None
    ) -> bool:
        """Reads the line as part of a Python traceback, and returns whether that settles it."""
        number = self._line.number
        decides = match is not None and match.rule.scope == "line"
        if markers.FATAL_ANNOUNCEMENT.match(text):
            self._announce(text)
            return match is None
        if "Traceback (most" in text and (header := tracebacks.HEADER.search(text)):
            # An exception that only quotes another traceback leads on to that one's exception.
            is_nested = (
                traceback
                and traceback.is_in_stack
                and tracebacks.PLAIN_EXCEPTION.match(text.lstrip())
            )
            if not (is_nested or is_quoted(text, header.start())):
                self._begin_traceback(text)
            return match is None
        if frame := tracebacks.parse_frame(text):
            is_logged_error = self._parsed.site and self._parsed.level not in _BELOW_ERROR
            if traceback is None and is_logged_error and not self._has_heading:
                self._begin_traceback(text)  # the log lacks its start
            self._traceback_reader().read_frame(frame, number, text)
            return not decides
        if preamble := tracebacks.PREAMBLE.match(text):
            self._preamble = preamble
            return not decides
        if traceback:
            if tracebacks.CHAIN.match(text):
                traceback.chain(is_from="direct cause" in text)
                return True
            if traceback.read_exception(number, text, self._begin):
                return self._note_exception(traceback)
            # A fault is no part of a harmless exception's message, and source is indented.
            is_apart = match and (
                traceback.is_excused or (traceback.is_in_stack and not text[0].isspace())
            )
            if not (decides or is_apart) and traceback.read_other(number, text):
                return self._note_exception(traceback)
        if decides or not tracebacks.PLAIN_EXCEPTION.match(text):
            return False
        return self._traceback_reader().read_bare_exception(number, text, self._begin)

    def _as_error(self, text: str, match: Match) -> Match | None:
        """Returns the match if words like "CUDA error" are neither information nor code here."""
        if level_of(self._parsed) in ("DEBUG", "INFO") or tracebacks.CUDA_HINT.match(text):
            return None
        traceback = self._traceback_readers.get((self._parsed.level, self._parsed.site))
        if traceback and traceback.is_in_stack and text[0].isspace():
            return None
        # An exception with these words could be of a more exact kind, and so could this.
        exact = self._rules.for_exception(text, "")
        return exact if exact and exact.rule.role is not RuleRole.NOTE else match

    def _read_plain(self, text: str) -> None:
        """Begins a finding for an ERROR line that no rule knows."""
        parsed = self._parsed
        if parsed.level in _BELOW_ERROR or not (parsed.level or _MAY_BE_ERROR.search(text, 0, 200)):
            return
        is_continuation = self._continues and parsed.level and text[0].isspace()
        if is_continuation or level_of(parsed) in (None, *_BELOW_ERROR):
            return
        # What a script prints after "Answer: " is not vLLM's, and a dump only follows an error.
        if not self._rules.echo(text):
            self._plain = self._begin(text, FindingForm.PLAIN)

    def _settle_plain(self, plain: Finding, text: str) -> None:
        is_heading = self._continues and tracebacks.HEADER.match(text.lstrip(" +|"))
        (self._findings.discard if is_heading else self._findings.close)(plain)
        self._plain = None

    def _note_exception(self, traceback: TracebackReader) -> bool:
        latest = traceback.latest
        self.has_fatal |= bool(latest and latest.is_fatal and latest.form is FindingForm.TRACEBACK)
        return True

    def _traceback_reader(self) -> TracebackReader:
        key = (self._parsed.level, self._parsed.site)
        if key not in self._traceback_readers:
            if len(self._traceback_readers) == _MOST_TRACEBACK_READERS:
                self._traceback_readers.pop(next(iter(self._traceback_readers))).close()
            self._traceback_readers[key] = TracebackReader(self._rules, self._findings, self._reach)
        return self._traceback_readers[key]

    def _announce(self, text: str) -> None:
        """Notes vLLM's line about a fatal error, which the traceback after it replaces."""
        if self._announced:
            self._findings.close(self._announced)
            self._announced = None
        self._announced = self._begin(text, FindingForm.CUT_OFF)
        self._announced.is_fatal = not self._announced.is_handled

    def _begin_traceback(self, text: str) -> None:
        traceback, preamble = self._traceback_reader(), self._preamble
        finding = self._begin("a traceback that breaks off", FindingForm.TRACEBACK)
        finding.form = FindingForm.CUT_OFF
        traceback.is_group |= "Exception Group" in text
        traceback.begin(finding)
        if preamble and not finding.is_logged:
            finding.is_ignored = bool(preamble["ignored"])
            finding.is_uncaught = not finding.is_ignored
            finding.is_in_thread = bool(preamble["thread"])
            if not traceback.is_interleaved:
                finding.process_name = preamble["process"]
            self._preamble = None

    def _begin(self, message: str, form: FindingForm) -> Finding:
        line, parsed = self._line, self._parsed
        message = shorten(message, LONGEST_LINE)
        finding = Finding(self._process, line.time, line.number, self._timeline.now, message, form)
        finding.excerpt = [(line.number, message)]
        finding.torch_rank = parsed.torch_rank
        finding.is_logged = parsed.level is not None
        finding.is_handled = parsed.level in _BELOW_ERROR
        # Not INFO, at which uvicorn reports a death, and a wrapper passes on its child's output.
        finding.is_handled |= form is FindingForm.LINE and level_of(parsed) in ("DEBUG", "WARNING")
        if form is FindingForm.TRACEBACK and self._announced and not finding.is_handled:
            finding.is_fatal, finding.time = self._announced.is_fatal, self._announced.time
            self._findings.discard(self._announced)
            self._announced = None
        self._findings.open(finding)
        if form is not FindingForm.PLAIN:
            self._timeline.note_finding(line, parsed)
        return finding

    def _begin_by_rule(self, text: str, match: Match) -> None:
        # In a very long line, keep the part that matched.
        start = max(0, min(match.found.start(), match.found.end() - LONGEST_LINE + 1))
        finding = self._begin(text[start : start + 2 * LONGEST_LINE].strip(), FindingForm.LINE)
        finding.is_handled |= bool(_UNLOGGED_WARNING.search(text, 0, match.found.start() + 9))
        if match.rule.kind is Kind.NATIVE_CRASH and self._parsed.level == "INFO":
            finding.is_handled = False  # it ran into that line, and only a warning would quote it
        finding.is_relayed = markers.RELAY.match(finding.message) is not None
        finding.classify(match)
        self.has_fatal |= finding.is_fatal
        if finding.kind is not Kind.NATIVE_CRASH or finding.is_handled:
            self._findings.close(finding)
            return
        if self._native:
            self._findings.close(self._native)
        self._native, self._native_place = finding, self._reach.place
        self._is_own_thread = not text.lstrip().startswith("Fatal Python error")

    def _read_native(self, finding: Finding, text: str, match: Match | None) -> bool:
        """Reads a native crash's `what():` or stack, and returns whether the line was that."""
        number = self._line.number
        is_near = self._reach.is_near(self._native_place)
        is_abort = finding.message.startswith("terminate called")
        if is_near and is_abort and "what():" in text:
            words = text.rpartition("what():")[2].strip()
            finding.line, finding.message = number, shorten(words, LONGEST_LINE)
            finding.matched = finding.message
            if explained := self._rules.for_exception(words, ""):
                finding.classify(explained)
        elif is_near and self._line.pid != 0 and text == finding.message:
            finding.count += 1  # each thread that crashes says so, and the process dies once
        elif is_near and (self._parsed.level or match):
            return False  # another thread or process speaks in between
        elif is_near and len(finding.excerpt) == 1 and tracebacks.PANIC.match(finding.message):
            finding.message = shorten(f"{finding.message} {text}", LONGEST_LINE)
        elif not (is_near and tracebacks.NATIVE_DETAIL.match(text)):
            self._findings.close(finding)
            self._native = None
            return False
        elif text.startswith(("Thread ", "Current thread ", "Stack (")):
            self._is_own_thread = bool(tracebacks.OWN_THREAD.match(text))
        elif self._is_own_thread and (frame := tracebacks.parse_frame(text)):
            finding.frames = [frame, *finding.frames][-_NATIVE_FRAMES:]
        if text and self._is_own_thread and len(finding.excerpt) < _NATIVE_LINES:
            finding.excerpt.append((number, shorten(text, LONGEST_LINE)))
        self._native_place = self._reach.place
        return True
