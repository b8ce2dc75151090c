"""One error in the log, and a list of them that no flood can fill."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto

from harness.kinds import Kind
from harness.logs.roster import Process
from harness.logs.rules import Match, Rule, RuleRole
from harness.logs.timeline import Moment

_DIFFERENT_KEPT = 2000
_NUMBERS = re.compile(r"[0-9a-f]*\d[0-9a-f]*")
# Frames that every call passes through.
_PLUMBING = re.compile(r":(?:__call__|<(?!module)\w+>|\w*wrapper|inner|_?wrapped\w*|0x\w+|)$")
_IN_VLLM = re.compile(r"(?:^|/)vllm\w*/", re.MULTILINE)


class Form(Enum):
    LINE = auto()  # a line that a rule knows
    TRACEBACK = auto()
    CUT_OFF = auto()  # a traceback, or its announcement, without the exception
    BARE = auto()  # an exception without its traceback


@dataclass(eq=False)
class Finding:
    process: Process
    time: float
    line: int
    moment: Moment
    message: str
    form: Form
    excerpt: list[tuple[int, str]] = field(default_factory=list)
    frames: list[str] = field(default_factory=list)  # `path:function`, the outermost first
    rule: Rule | None = None
    matched: str = ""
    blamed: dict[str, int] = field(default_factory=dict)  # by a rule's named groups
    torch_rank: int | None = None
    process_name: str | None = None  # as multiprocessing gives it, above the traceback
    earlier_links: list[tuple[int, str]] = field(default_factory=list)  # of its chain
    count: int = 1
    is_consequence: bool = False
    is_fatal: bool = False
    is_handled: bool = False  # vLLM caught it, and logged it below the ERROR level
    is_logged: bool = False
    is_uncaught: bool = False  # it ended its process or its thread
    is_ignored: bool = False  # raised in a destructor or at exit
    is_relayed: bool = False  # it happened in another process than the one that prints it

    @property
    def kind(self) -> Kind:
        return self.rule.kind if self.rule else Kind.PYTHON_EXCEPTION

    @property
    def role(self) -> RuleRole:
        return self.rule.role if self.rule else RuleRole.CAUSE

    @property
    def stack(self) -> str:
        return "\n".join(self.frames)

    @property
    def passes_through_vllm(self) -> bool:
        return _IN_VLLM.search(self.stack) is not None

    @property
    def function(self) -> str | None:
        """The innermost one of vLLM's own, since other packages' insides change more often."""
        telling = [frame for frame in self.frames if not _PLUMBING.search(frame)]
        chosen = [frame for frame in telling if _IN_VLLM.search(frame)] or telling
        return chosen[-1].partition(":")[2] if chosen else None

    @property
    def asserted(self) -> str | None:
        """The source of the statement that raised it, if that is an `assert`."""
        above = [text.strip() for number, text in self.excerpt if number < self.line]
        return above[-1] if above and above[-1].startswith("assert ") else None

    def classify(self, match: Match) -> None:
        rule = self.rule = match.rule
        self.matched = match.found[0]
        groups = match.found.groupdict().items()
        self.blamed = {k: int(v) for k, v in groups if v and v.isdecimal() and len(v) < 10}
        self.is_consequence = rule.role in (RuleRole.CONSEQUENCE, RuleRole.SYMPTOM)
        if rule.fatal:
            self.is_fatal = True
        if rule.fatal or rule.is_own:  # whoever writes a rule means it, at any level
            self.is_handled = False


class FindingList:
    """Of each error it keeps the first and the latest, which shows whether vLLM recovered."""

    def __init__(self) -> None:
        self._open: dict[Finding, None] = {}
        self._kept: dict[tuple[object, ...], list[Finding]] = {}

    def all(self) -> list[Finding]:
        found = [*self._open, *(finding for same in self._kept.values() for finding in same)]
        return sorted(found, key=lambda finding: (finding.time, finding.moment.order))

    def open(self, finding: Finding) -> None:
        """A finding is listed at once, and filled in until it is closed."""
        self._open[finding] = None

    def discard(self, finding: Finding) -> None:
        self._open.pop(finding, None)

    def close(self, finding: Finding) -> None:
        if finding not in self._open:
            return
        del self._open[finding]
        key: tuple[object, ...] = (
            *(finding.rule, finding.form, finding.moment.stage, finding.is_consequence),
            *(finding.is_fatal, finding.is_handled, finding.is_uncaught, finding.is_ignored),
        )
        text = _NUMBERS.sub("", finding.message[:200])
        exact = (
            *key,
            finding.process,
            finding.process_name,
            text,
            *finding.frames[-1:],
            *finding.blamed.values(),
        )
        if exact in self._kept or len(self._kept) < _DIFFERENT_KEPT:
            key = exact
        same = self._kept.setdefault(key, [])
        if len(same) == 2:
            same[0].count += same.pop().count
        same.append(finding)
