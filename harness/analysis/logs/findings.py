"""One error in the log, and a list of them that no flood can fill."""

import re
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

from harness.analysis.logs.roster import Process
from harness.analysis.logs.rules import Match, Rule, RuleRole
from harness.analysis.logs.timeline import Moment, Stage
from harness.core.kinds import OF_A_FAULT, Kind

_DIFFERENT_KEPT = 2000  # of each form
_WORDINGS_KEPT = 10  # of one traceback, which a `known_failure` may tell apart by their numbers
# These are meant to end the thread or the process in which they are raised.
_OF_NO_REQUEST = ("interrupted", "side-job")
_FAILED_EXIT = re.compile(r"SystemExit: (?!0$|None$)")
_OF_A_COLLECTIVE = re.compile(r"[NR]CCL|[Gg]loo")
_NUMBERS = re.compile(r"[0-9a-f]*\d[0-9a-f]*")
# Frames that every call passes through.
_PLUMBING = re.compile(r":(?:__call__|<(?!module)\w+>|\w*wrapper|inner|_?wrapped\w*|0x\w+|)$")
_IN_VLLM = re.compile(r"(?:^|/)vllm\w*/", re.MULTILINE)


class FindingForm(Enum):
    """How an error was printed."""

    LINE = auto()  # a line that a rule knows
    TRACEBACK = auto()
    CUT_OFF = auto()  # a traceback, or its announcement, without the exception
    BARE = auto()  # an exception without its traceback
    PLAIN = auto()  # a line at the ERROR level that no rule knows


@dataclass(eq=False)
class Finding:
    """One error in the log. Whether it fails the case is for the checks to decide."""

    process: Process
    time: float
    line: int
    moment: Moment
    message: str
    form: FindingForm
    excerpt: list[tuple[int, str]] = field(default_factory=list)
    frames: list[str] = field(default_factory=list)  # `path:function`, the outermost first
    rule: Rule | None = None
    matched: str = ""
    blamed: dict[str, int] = field(default_factory=dict)  # by a rule's named groups
    torch_rank: int | None = None
    process_name: str | None = None  # as multiprocessing gives it, above the traceback
    earlier_links: list[tuple[int, str]] = field(default_factory=list)  # of its chain
    hidden_links: list[str] = field(default_factory=list)  # errors in whose handling it was raised
    count: int = 1
    is_consequence: bool = False
    is_fatal: bool = False
    is_handled: bool = False  # vLLM caught it, and logged it below the ERROR level
    is_logged: bool = False
    is_uncaught: bool = False  # it ended its process or its thread
    is_in_thread: bool = False  # Python says that it ended only a thread
    is_ignored: bool = False  # raised in a destructor or at exit
    is_relayed: bool = False  # it happened in another process than the one that prints it

    @property
    def kind(self) -> Kind:
        if self.rule:
            return self.rule.kind
        return Kind.LOGGED_ERROR if self.form is FindingForm.PLAIN else Kind.PYTHON_EXCEPTION

    @property
    def role(self) -> RuleRole:
        return self.rule.role if self.rule else RuleRole.CAUSE

    @property
    def is_excused(self) -> bool:
        """Whether a rule says that it does no harm, and vLLM does not say otherwise."""
        if self.rule is None or self.role is not RuleRole.NOTE:
            return self.role is RuleRole.HARMLESS
        is_at_work = self.moment.stage in (Stage.SERVING, Stage.BATCH)
        if is_at_work and _FAILED_EXIT.match(self.message) and "handler" not in self._innermost:
            return False  # only a signal's handler exits like that because somebody asked
        is_unasked = "CancelledError" in self.matched and self.moment.stage is not Stage.STOPPING
        if self.rule.name in _OF_NO_REQUEST and not is_unasked:
            return True
        return not (self.is_fatal or self.is_uncaught)

    @property
    def ends_process(self) -> bool:
        return self.is_fatal or (self.is_uncaught and not self.is_in_thread)

    @property
    def is_plain_error(self) -> bool:
        """Whether it has no traceback, and is no fault of a GPU, a collective or a transfer."""
        is_fault = self.is_fatal or self.kind in OF_A_FAULT or self.is_broken_collective
        is_bare = self.form is FindingForm.BARE and not is_fault
        is_ruled = self.rule is not None and self.rule.is_own
        return (self.form is FindingForm.PLAIN or is_bare) and not (
            is_ruled or self.is_excused or self.is_handled
        )

    @property
    def is_broken_collective(self) -> bool:
        """Whether NCCL or gloo lost a connection, which is to a rank and never to a client."""
        is_lost = self.rule is not None and self.rule.name == "peer-lost"
        return is_lost and _OF_A_COLLECTIVE.search(self.message) is not None

    @property
    def _innermost(self) -> str:
        return "".join(self.frames[-1:])

    @property
    def stack(self) -> str:
        return "\n".join(self.frames)

    @property
    def passes_through_vllm(self) -> bool:
        return _IN_VLLM.search(self.stack) is not None

    @property
    def function(self) -> str | None:
        """The innermost function, if possible vLLM's own, since other packages' change more."""
        telling = [frame for frame in self.frames if not _PLUMBING.search(frame)]
        chosen = [frame for frame in telling if _IN_VLLM.search(frame)] or telling
        return chosen[-1].partition(":")[2] if chosen else None

    @property
    def asserted(self) -> str | None:
        """The source of the statement that raised it, if that is an `assert`."""
        above = [text.strip() for number, text in self.excerpt if number < self.line]
        return above[-1] if above and above[-1].startswith("assert ") else None

    def classify(self, match: Match) -> None:
        """Applies the rule that has matched."""
        rule = self.rule = match.rule
        self.matched = match.found[0]
        groups = match.found.groupdict().items()
        self.blamed = {k: int(v) for k, v in groups if v and v.isdecimal() and len(v) < 10}
        self.is_consequence = rule.role in (RuleRole.CONSEQUENCE, RuleRole.SYMPTOM)
        # A process that has crashed logs no warning, so there the words are only quoted.
        is_quoted = self.is_handled and rule.kind is Kind.NATIVE_CRASH and not self.is_consequence
        if is_quoted and not rule.is_own:
            return
        self.is_fatal |= rule.fatal
        counts = rule.any_level and self.moment.stage is not Stage.STARTUP
        if rule.fatal or counts or rule.is_own:  # whoever writes a rule means it, at any level
            self.is_handled = False


class FindingList:
    """The findings of a log, bounded so that no flood can fill it.

    Of each error it keeps the first and the latest, which shows whether vLLM recovered.
    """

    def __init__(self) -> None:
        self._open: dict[Finding, None] = {}
        self._kept: dict[tuple[object, ...], list[Finding]] = {}
        self._different: Counter[FindingForm] = Counter()

    def all(self) -> list[Finding]:
        found = [*self._open, *(finding for same in self._kept.values() for finding in same)]
        return sorted(found, key=lambda finding: (finding.time, finding.moment.order))

    def open(self, finding: Finding) -> None:
        """Lists a finding at once, although it is filled in until it is closed."""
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
            *(_NUMBERS.sub("", link[:200]) for link in finding.hidden_links),
        )
        if exact in self._kept or self._different[finding.form] < _DIFFERENT_KEPT:
            self._different[finding.form] += exact not in self._kept
            key = exact
        same = self._kept.setdefault(key, [])
        if len(same) >= 2 and not _is_new_wording(same):
            same[0].count += same.pop().count
        same.append(finding)


def _is_new_wording(same: list[Finding]) -> bool:
    *earlier, latest = same
    if latest.form is not FindingForm.TRACEBACK or len(same) > _WORDINGS_KEPT:
        return False
    return all(finding.message != latest.message for finding in earlier)
