"""Finding errors in one process's lines: by rule, and by putting tracebacks back together."""

import re
from collections import Counter, deque
from dataclasses import dataclass, field
from enum import Enum, auto

from harness.dialect import markers
from harness.dialect.prefixes import ParsedLine
from harness.kinds import Kind
from harness.logs.roster import Process
from harness.logs.rules import Rule, first_match
from harness.record.format import Line
from harness.text import shorten

_TRACEBACK = re.compile(r"Traceback \(most recent call last\):$")
_CHAIN = re.compile(r"During handling of the above exception|The above exception was the direct")
_EXCEPTION = re.compile(r"[A-Za-z_][\w.<>]*(?::|$)")
_NOT_THE_EXCEPTION = re.compile(r"[A-Z]+:\s|Process \S+:$|Exception (?:ignored|in thread)")
_FRAME = re.compile(r'\s*File "[^"]*", line \d+,? in (?P<function><\w+>|[\w.:]+)')
_GROUP_MARGIN = re.compile(r"\s*[+|](?: |$)")
_NATIVE_DETAIL = re.compile(r"\s|$|frame #|Exception raised|(?:Current )?[Tt]hread ")
_LONGEST_LINE = 1000
_STACK_LINES = 6
_MESSAGE_LINES = 6
_REPEATS_KEPT = 20  # so that a flood of one error cannot fill the memory


@dataclass(eq=False)
class Finding:
    process: Process
    time: float
    line: int
    message: str
    excerpt: list[tuple[int, str]] = field(default_factory=list)
    rule: Rule | None = None
    function: str | None = None  # the innermost one that the stack names
    is_consequence: bool = False
    is_fatal: bool = False
    is_handled: bool = False  # vLLM caught it, and logged it below the ERROR level

    @property
    def kind(self) -> Kind:
        return self.rule.kind if self.rule else Kind.PYTHON_EXCEPTION

    def classify(self, rule: Rule) -> None:
        self.rule = rule
        self.is_consequence = rule.role == "consequence"
        if rule.fatal:
            self.is_fatal, self.is_handled = True, False


class _Reading(Enum):
    NOTHING = auto()
    STACK = auto()
    MESSAGE = auto()
    NATIVE_STACK = auto()


class FindingReader:
    """Reads the lines of one process. A finding is listed at once, and then filled in."""

    def __init__(self, process: Process) -> None:
        self.findings: list[Finding] = []
        self.has_fatal = False
        self._process = process
        self._reading = _Reading.NOTHING
        self._current: Finding | None = None
        self._earlier_link: Finding | None = None
        self._stack: deque[tuple[int, str]] = deque(maxlen=_STACK_LINES)
        self._message: list[str] = []
        self._level: str | None = None
        self._repeats: Counter[tuple[str, bool]] = Counter()
        self._is_chained = self._is_group = self._is_doomed = False

    def feed(self, line: Line, parsed: ParsedLine) -> None:
        text = parsed.message.rstrip()
        if self._is_group and (margin := _GROUP_MARGIN.match(text)):
            text = text[margin.end() :]
        rule = first_match(text, "line")
        if rule and rule.role == "harmless":
            return
        self._is_doomed |= bool(markers.FATAL_ANNOUNCEMENT.match(text))
        if _TRACEBACK.search(text):
            self._begin_traceback(line, parsed.level, text)
        elif _CHAIN.match(text):
            self._is_chained, self._reading = True, _Reading.NOTHING
            return
        elif self._current and self._continues(self._current, line, parsed.level, text, rule):
            self.has_fatal |= self._current.is_fatal
            return
        if rule:
            self._begin_by_rule(line, text, rule)

    def _continues(
        self, finding: Finding, line: Line, level: str | None, text: str, rule: Rule | None
    ) -> bool:
        row = (line.number, shorten(text, _LONGEST_LINE))
        is_same_voice = level == self._level and not _NOT_THE_EXCEPTION.match(text)
        if self._reading is _Reading.STACK:
            # Another thread may speak in the middle of a traceback, which then goes on.
            return is_same_voice and self._read_stack(finding, row, rule)
        if self._reading is _Reading.MESSAGE and is_same_voice and text and not rule:
            if len(self._message) < _MESSAGE_LINES:
                self._read_message(finding, row)
            return True
        if self._reading is _Reading.NATIVE_STACK and not level and _NATIVE_DETAIL.match(text):
            _read_native_stack(finding, row, rule)
            return True
        self._reading = _Reading.NOTHING
        return False

    def _begin_traceback(self, line: Line, level: str | None, text: str) -> None:
        self._earlier_link = self._current if self._is_chained else None
        self._is_group |= "Exception Group" in text
        self._is_chained, self._reading, self._level = False, _Reading.STACK, level
        self._stack.clear()
        self._message.clear()
        self._current = self._list(line, "a traceback that breaks off")
        self._current.is_handled = level in ("DEBUG", "INFO", "WARNING")

    def _read_stack(self, finding: Finding, row: tuple[int, str], rule: Rule | None) -> bool:
        text = row[1]
        if not _EXCEPTION.match(text):
            if frame := _FRAME.match(text):
                finding.function = frame["function"]
            if text.strip(" ^~"):
                self._stack.append(row)
            return rule is None
        finding.line, finding.message = row
        finding.excerpt = list(self._stack)
        finding.is_fatal = self._is_doomed and not finding.is_handled
        self._reading = _Reading.MESSAGE
        self._read_message(finding, row)
        if rule:
            # "Worker failed with error '<an illegal access>'" only repeats a worker's error.
            is_repeat = finding.is_consequence
            finding.classify(rule)
            finding.is_consequence |= is_repeat
        if self._earlier_link:
            self._fold_chain(self._earlier_link, finding)
        return True

    def _read_message(self, finding: Finding, row: tuple[int, str]) -> None:
        finding.excerpt.append(row)
        self._message.append(row[1])
        is_decided = finding.rule is not None and finding.rule.scope == "line"
        if not is_decided and (rule := first_match("\n".join(self._message), "exception")):
            finding.classify(rule)

    def _fold_chain(self, earlier: Finding, later: Finding) -> None:
        """A chain is one error: its last link, unless an earlier one says more."""
        earlier.is_fatal |= later.is_fatal
        if later.is_consequence or (earlier.rule and not later.rule):
            later.is_consequence = True
        elif earlier.kind is not Kind.ILLEGAL_MEMORY_ACCESS and earlier in self.findings:
            later.time = earlier.time
            self.findings.remove(earlier)

    def _begin_by_rule(self, line: Line, text: str, rule: Rule) -> None:
        found = rule.pattern.search(text)
        # In a very long line, keep the part that matched.
        start = max(0, found.end() - _LONGEST_LINE + 1) if found else 0
        finding = self._list(line, shorten(text[start:].strip(), _LONGEST_LINE))
        finding.classify(rule)
        self.has_fatal |= rule.fatal
        if rule.kind is Kind.NATIVE_CRASH:
            self._current, self._reading = finding, _Reading.NATIVE_STACK

    def _list(self, line: Line, message: str) -> Finding:
        if self.findings:
            last = self.findings[-1]
            key = (re.sub(r"\d+", "", last.message), last.is_handled)
            self._repeats[key] += 1
            if self._repeats[key] > _REPEATS_KEPT:
                self.findings.pop()
        finding = Finding(self._process, line.time, line.number, message, [(line.number, message)])
        self.findings.append(finding)
        return finding


def _read_native_stack(finding: Finding, row: tuple[int, str], rule: Rule | None) -> None:
    text = row[1]
    if finding.kind is Kind.NATIVE_CRASH and (rule or text.lstrip().startswith("what():")):
        finding.line, finding.message = row[0], text.strip()
        if explained := rule or first_match(text, "exception"):
            finding.classify(explained)
    elif rule and rule.kind is Kind.ILLEGAL_MEMORY_ACCESS:
        finding.classify(rule)
    frame = _FRAME.match(text)
    if frame and finding.function is None and not frame["function"].startswith("0x"):
        finding.function = frame["function"]
    if text and len(finding.excerpt) <= _STACK_LINES:
        finding.excerpt.append(row)
