"""Diagnosing logs while they grow, and deciding when the answer will no longer change."""

import select
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path

from harness.analysis.checks.causes import may_hide_a_cause
from harness.analysis.checks.log_only import LogOnlyRun, is_beyond_excuse, verdict_on
from harness.analysis.log_files.growing import MOST_KEPT, GrowingSource
from harness.analysis.logs.rules import RuleBook, load_rules
from harness.analysis.logs.timeline import Stage
from harness.analysis.masking import without_secrets
from harness.analysis.reports.failures import describe_log, summary
from harness.core.recording.format import Line
from harness.core.text import progress, shorten
from harness.core.verdict import Check, Outcome, Status, Verdict
from harness.core.waiting import Wait
from harness.scenario.project import find_project

# Seconds for which a failure has to stay the root cause, before it is the answer.
_FOR_OTHER_RANKS = 3.0
_FOR_A_CAUSE = 15.0  # behind a knock-on error or a vague one, or in a line that is half written
_FOR_RECOVERY = 600.0  # from what later lines can excuse, and for a stop to finish
_QUIET_AFTER_STOP = 30.0
_POLL = 0.1
_SHORT = 1 << 18  # bytes; so short a log may yet turn out to have another format


def follow(names: list[str], rules_file: Path | None, is_strict: bool) -> tuple[Verdict, str]:
    """Returns the verdict and the report at the first failure, or when the logs end."""
    rules = load_rules(rules_file or find_project(Path.cwd()).rules_file)
    signals: list[int] = []
    with ExitStack() as undo:
        for number in (signal.SIGINT, signal.SIGTERM):  # between two reads, and never within one
            before = signal.signal(number, lambda received, _: signals.append(received))
            undo.callback(signal.signal, number, before)
        sources = [
            undo.enter_context(closing(GrowingSource(name, lambda: bool(signals))))
            for name in dict.fromkeys(names)
        ]
        for source in sources:
            if not source.exists:
                progress(f"{source.name} does not exist yet")
        follower = Follower(sources, rules, is_strict)
        wait = undo.enter_context(Wait())
        while not (verdict := follower.interrupted() if signals else follower.look()):
            wait.update(follower.step)
            pipes = [s.pipe for s in sources if s.pipe is not None and not s.has_ended]
            select.select(pipes, [], [], _POLL)
    return verdict, describe_log(verdict)


class Follower:
    """Reads what is new at each look, and gives a verdict once there is nothing to wait for."""

    def __init__(
        self,
        sources: Sequence[GrowingSource],
        rules: RuleBook,
        is_strict: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._sources, self._rules, self._is_strict, self._clock = sources, rules, is_strict, clock
        self._run = LogOnlyRun(sources, rules, None, is_strict)
        self._size = self._judged_size = -1
        self._last_growth = self._next_judging = self._failing_since = clock()
        self._failure: object = None
        self._patience = 0.0
        self._doubt = ""  # a failure that later lines can excuse

    @property
    def step(self) -> str:
        if missing := [source.name for source in self._sources if not source.exists]:
            return f"waiting for {', '.join(missing)}"
        if self._failure and self._doubt:
            return f"waiting to see whether vLLM gets past this: {shorten(self._doubt, 200)}"
        if self._failure:
            return "vLLM has failed; waiting for the other ranks' lines"
        if running := self._still_running():
            return f"following the log, in which {running}"
        last = self._run.timeline.last_step
        return f"following the log, whose last step is '{last[0]}'" if last else "following the log"

    def look(self) -> Verdict | None:
        self._run.read()
        now, size = self._clock(), sum(source.size for source in self._sources)
        if size != self._size:
            self._size, self._last_growth = size, now
        if any(source.is_behind for source in self._sources):
            return None
        if all(source.has_ended for source in self._sources):
            return self._last_word("the log ends", (Stage.STOPPING, Stage.BATCH_DONE))
        if self._is_quiet_after_stop(_QUIET_AFTER_STOP):
            for source in self._sources:  # nanobind, for one, ends its last line with no newline
                source.end_line()
        if size != self._judged_size and now >= self._next_judging:
            self._judge(anew=size <= _SHORT)
            self._next_judging = self._clock() + 4 * (self._clock() - now)  # vLLM needs the cores
        if self._is_due():
            verdict = self._last_word("the log falls silent", (Stage.STOPPING,))
            return verdict if self._is_due() else None
        return None

    def interrupted(self) -> Verdict:
        is_all_read = not any(s.is_behind or s.has_half_a_line for s in self._sources)
        return self._last_word(
            "the follow is interrupted", (Stage.STOPPING,) if is_all_read else ()
        )

    def _is_due(self) -> bool:
        now, patience = self._clock(), self._patience
        is_in_a_line = any(source.has_half_a_line for source in self._sources)
        is_over = self._failure is not None or not self._still_running()
        if is_in_a_line:
            patience = max(patience, _FOR_A_CAUSE)
        elif self._is_quiet_after_stop(_QUIET_AFTER_STOP if is_over else _FOR_RECOVERY):
            return True
        return self._failure is not None and now - self._failing_since >= patience

    def _is_quiet_after_stop(self, seconds: float) -> bool:
        has_stopped = self._run.timeline.stage is Stage.STOPPING
        is_quiet = self._clock() - self._last_growth >= seconds
        return has_stopped and is_quiet and all(source.exists for source in self._sources)

    def _still_running(self) -> str | None:
        """Says what a stop has not been seen to end. It may drain, hang or have been killed."""

        def place(line: Line) -> str:
            file = self._run.file_of(line.node)
            return f"line {line.number} of {file}" if file else f"line {line.number}"

        timeline = self._run.timeline
        if timeline.stage is not Stage.STOPPING:
            return None
        if up := next(chain(*timeline.unclosed.values()), None):
            return f"the server that came up at {place(up)} has not finished a stop"
        if start := timeline.server.next_start:
            return f"vLLM starts again at {place(start)}"
        return None

    def _judge(self, anew: bool) -> Verdict:
        """Judges the text so far. Read `anew`, it has the very order that `diagnose` sees."""
        if anew and all(source.size <= MOST_KEPT for source in self._sources):
            for source in self._sources:
                source.rewind()
            self._run = LogOnlyRun(self._sources, self._rules, None, self._is_strict)
        run, self._judged_size = self._run, self._size
        verdict, causes = verdict_on(run)
        verdict, failure = without_secrets(verdict), None
        if cause := verdict.root_cause:
            is_final = any(is_beyond_excuse(problem, run.timeline) for problem in run.problems)
            is_vague = verdict.cause_is_missing or may_hide_a_cause(causes[0])
            failure = (cause.signature, cause.rank, is_final)
            patience = _FOR_A_CAUSE if is_vague else _FOR_OTHER_RANKS
            self._patience = patience if is_final else _FOR_RECOVERY
            self._doubt = "" if is_final else summary(cause)
        if failure != self._failure:
            self._failure, self._failing_since = failure, self._clock()
        return verdict

    def _last_word(self, how: str, clean_ends: Sequence[Stage]) -> Verdict:
        """A server that was well so far has not passed: a kill leaves no line."""
        verdict, timeline = self._judge(anew=True), self._run.timeline
        if verdict.root_cause:
            return verdict
        was_let_go = timeline.server.was_let_go and Stage.BATCH_DONE in clean_ends
        if missing := [source.name for source in self._sources if not source.exists]:
            verdict.reason = f"{', '.join(missing)} never appeared"
        elif verdict.outcome is Outcome.PASSED and (running := self._still_running()):
            verdict.reason = f"{how}, and {running}; there is no failure so far"
        elif verdict.outcome is Outcome.PASSED and not (timeline.stage in clean_ends or was_let_go):
            verdict.reason = f"{how} before vLLM has stopped; there is no failure so far"
        else:
            return verdict
        verdict.outcome, verdict.checks = Outcome.UNKNOWN, dict.fromkeys(Check, Status.NOT_RUN)
        return verdict
