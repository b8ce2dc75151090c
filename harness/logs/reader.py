"""Finding the errors in one process's lines: by rule, in tracebacks and in native stacks."""

import re

from harness.dialect import markers
from harness.dialect.prefixes import ParsedLine, is_quoted
from harness.kinds import Kind
from harness.logs import syntax
from harness.logs.findings import Finding, FindingList, Form
from harness.logs.reach import Reach
from harness.logs.roster import Process
from harness.logs.rules import Match, RuleBook, RuleRole
from harness.logs.timeline import Timeline
from harness.logs.tracebacks import LONGEST_LINE, TracebackReader
from harness.record.format import Line
from harness.text import shorten

_BELOW_ERROR = ("DEBUG", "INFO", "WARNING")
_UNLOGGED_WARNING = re.compile(r"NCCL (?:WARN|INFO)|Warning: |\bWARN(?:ING)?\b")
_REQUEST_LOGGER = re.compile(r"(?:.*/)?(?:request_)?logger\.py:")
_NATIVE_LINES, _NATIVE_FRAMES = 7, 40
_MOST_VOICES = 64


class FindingReader:
    def __init__(
        self, process: Process, rules: RuleBook, findings: FindingList, timeline: Timeline
    ) -> None:
        self.has_fatal = False
        self._process = process
        self._rules = rules
        self._findings = findings
        self._timeline = timeline
        self._reach = Reach()
        self._voices: dict[tuple[str | None, str | None], TracebackReader] = {}
        self._announced: Finding | None = None
        self._preamble: re.Match[str] | None = None
        self._native: Finding | None = None
        self._native_place = 0
        self._is_own_thread = False

    def feed(self, line: Line, parsed: ParsedLine) -> None:
        self._line, self._parsed = line, parsed
        self._reach.advance(line)
        text = parsed.message.rstrip()
        if parsed.site and parsed.level != "ERROR" and _REQUEST_LOGGER.match(parsed.site):
            return
        voice = self._voices.get((parsed.level, parsed.site))
        if voice and voice.is_group and (margin := syntax.GROUP_MARGIN.match(text)):
            text = text[margin.end() :]
        match = self._rule_for(text)
        if self._native and self._read_native(self._native, text, match):
            return
        if not self._read_python(voice, text, match) and match:
            self._begin_by_rule(text, match)

    def _rule_for(self, text: str) -> Match | None:
        match = self._rules.for_line(text)
        if match is None or (match.rule.role is RuleRole.HARMLESS and not match.rule.is_own):
            return None
        return None if is_quoted(text, match.found.start()) else match

    def _read_python(self, voice: TracebackReader | None, text: str, match: Match | None) -> bool:
        """Whether the line is spent."""
        number = self._line.number
        if markers.FATAL_ANNOUNCEMENT.match(text):
            self._announce(text)
        if "Traceback (most" in text and (header := syntax.HEADER.search(text)):
            if not is_quoted(text, header.start()):
                self._begin_traceback(text)
            return False
        if frame := syntax.parse_frame(text):
            self._voice().read_frame(frame, number, text)
            return False
        if preamble := syntax.PREAMBLE.match(text):
            self._preamble = preamble
            return False
        if voice:
            if syntax.CHAIN.match(text):
                voice.chain()
                return True
            if voice.read_exception(number, text, self._begin):
                return self._note_exception(voice)
            if not match and voice.read_other(number, text):
                return self._note_exception(voice)
        if not match and syntax.PLAIN_EXCEPTION.match(text):
            self._voice().read_bare_exception(number, text, self._begin)
        return False

    def _note_exception(self, voice: TracebackReader) -> bool:
        latest = voice.latest
        self.has_fatal |= bool(latest and latest.is_fatal and latest.form is Form.TRACEBACK)
        return True

    def _voice(self) -> TracebackReader:
        key = (self._parsed.level, self._parsed.site)
        if key not in self._voices:
            if len(self._voices) == _MOST_VOICES:
                self._voices.pop(next(iter(self._voices))).close()
            self._voices[key] = TracebackReader(self._rules, self._findings, self._reach)
        return self._voices[key]

    def _announce(self, text: str) -> None:
        if self._announced:
            self._findings.close(self._announced)
            self._announced = None
        self._announced = self._begin(text, Form.CUT_OFF)
        self._announced.is_fatal = not self._announced.is_handled

    def _begin_traceback(self, text: str) -> None:
        voice, preamble = self._voice(), self._preamble
        finding = self._begin("a traceback that breaks off", Form.TRACEBACK)
        finding.form = Form.CUT_OFF
        voice.is_group |= "Exception Group" in text
        voice.begin(finding)
        if preamble and not finding.is_logged:
            finding.is_ignored = bool(preamble["ignored"])
            finding.is_uncaught = not finding.is_ignored
            if not voice.is_interleaved:
                finding.process_name = preamble["process"]
            self._preamble = None

    def _begin(self, message: str, form: Form) -> Finding:
        line, parsed = self._line, self._parsed
        message = shorten(message, LONGEST_LINE)
        finding = Finding(self._process, line.time, line.number, self._timeline.now, message, form)
        finding.excerpt = [(line.number, message)]
        finding.torch_rank = parsed.torch_rank
        finding.is_logged = parsed.level is not None
        finding.is_handled = parsed.level in _BELOW_ERROR
        if form is Form.TRACEBACK and self._announced and not finding.is_handled:
            finding.is_fatal, finding.time = self._announced.is_fatal, self._announced.time
            self._findings.discard(self._announced)
            self._announced = None
        self._findings.open(finding)
        self._timeline.note_finding(line, parsed)
        return finding

    def _begin_by_rule(self, text: str, match: Match) -> None:
        # In a very long line, keep the part that matched.
        start = max(0, min(match.found.start(), match.found.end() - LONGEST_LINE + 1))
        finding = self._begin(text[start : start + 2 * LONGEST_LINE].strip(), Form.LINE)
        finding.is_handled |= bool(_UNLOGGED_WARNING.search(text, 0, match.found.start() + 9))
        finding.is_relayed = markers.RELAY.match(finding.message) is not None
        finding.classify(match)
        self.has_fatal |= finding.is_fatal
        if finding.kind is not Kind.NATIVE_CRASH:
            self._findings.close(finding)
            return
        if self._native:
            self._findings.close(self._native)
        self._native, self._native_place = finding, self._reach.place
        self._is_own_thread = not text.lstrip().startswith("Fatal Python error")

    def _read_native(self, finding: Finding, text: str, match: Match | None) -> bool:
        """Whether the line is more of a native crash: its `what():`, or its stack."""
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
        elif not (is_near and syntax.NATIVE_DETAIL.match(text)):
            self._findings.close(finding)
            self._native = None
            return False
        elif text.startswith(("Thread ", "Current thread ", "Stack (")):
            self._is_own_thread = bool(syntax.OWN_THREAD.match(text))
        elif self._is_own_thread and (frame := syntax.parse_frame(text)):
            finding.frames = [frame, *finding.frames][-_NATIVE_FRAMES:]
        if text and self._is_own_thread and len(finding.excerpt) < _NATIVE_LINES:
            finding.excerpt.append((number, shorten(text, LONGEST_LINE)))
        self._native_place = self._reach.place
        return True
