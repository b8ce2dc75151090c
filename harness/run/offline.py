"""The stages of a case without a server: our own driver's, and those of a user's script."""

import asyncio
import json
from collections import Counter
from typing import Any

from harness.analysis.logs.detector import TopologyEvidence
from harness.analysis.logs.keywords import required_words
from harness.analysis.logs.roster import Process
from harness.core.compat.markers import ENGINE_UP
from harness.core.compat.prefixes import parse_line
from harness.core.gpus import Gpu
from harness.core.recording.format import EventKind, Line
from harness.core.response import Response
from harness.run.deployment import Deployment
from harness.run.offline_job import LAST_PAUSE, rounds_of
from harness.run.stages import Stages
from harness.scenario.cases import Case

_SCRIPTS_OWN_END = 20.0  # seconds; a script that is about to exit also reports its engine dead


class OfflineStages(Stages):
    """The stages of our offline driver, which reports its progress in marked lines.

    Events are recorded as those lines arrive, so that they come before the exits.
    """

    def __init__(self, deployment: Deployment, case: Case, used: list[Gpu]) -> None:
        super().__init__(deployment, case, used)
        self._rounds = rounds_of(case)
        self._reports: Counter[tuple[str, int | None]] = Counter()
        self._answers: Counter[tuple[int, int]] = Counter()  # by round and engine
        self._open = self._sent = self._tokens = 0
        self._last_progress = 0.0
        self._pattern_began: float | None = None
        self._is_finished = False
        deployment.on_line = self._on_line

    async def _work(self) -> float | None:
        if await self._start(self._until(lambda: self._has_answered)) or self._has_answered:
            finishing = self._until(lambda: self._is_finished)
            await self._unless_stalled(finishing, self._waiting_since, lambda: self._open)
        return self._scenario.timeouts.shutdown if self._is_finished else None

    def _waiting_since(self) -> float:
        return self._last_progress

    def _on_line(self, line: Line) -> None:
        _, mark, text = line.text.partition(self._deployment.plan.report_mark)
        if not mark:
            return
        deployment, report = self._deployment, json.loads(text)
        kind, engine, number = report["kind"], report["engine"], report.get("batch")
        self._reports[kind, number] += 1
        is_last = self._reports[kind, number] == self._scenario.parallel.dp
        self._last_progress = max(self._last_progress, deployment.now())
        if kind == "started":
            deployment.record(EventKind.DRIVER, node=line.node, pid=line.pid, engine=engine)
        elif kind == "answer":
            self._record_answer(report)
        elif kind == "generating":
            self._pattern_began = self._pattern_began or deployment.now()
        elif kind == "ready" and is_last:
            deployment.record(EventKind.LISTENING)
            self._note_ready()
            self._begin_round(0)
        elif kind == "generated" and is_last:
            self._end_round(number)
        elif kind == "finished" and not self._is_finished:  # none does before all have generated
            self._is_finished = True
            deployment.record(EventKind.LOAD_DONE)
            deployment.record(EventKind.FINISHED)

    def _begin_round(self, number: int) -> None:
        self._open = sum(map(len, self._rounds[number].by_engine))
        self._last_progress += self._rounds[number].pause

    def _record_answer(self, report: dict[str, Any]) -> None:
        engine, key = report["engine"], (report["batch"], report["engine"])
        request, labels = self._rounds[report["batch"]].by_engine[engine][self._answers[key]]
        result = Response(
            request.output_tokens, report["tokens"], seconds=round(report["seconds"], 6)
        )
        result.finish_reason = report["finish_reason"]
        result.negative_ids = report["negative_ids"] or None
        if request.wants_logprobs:
            result.text = report.get("text")
            result.add_logprobs(report.get("logprobs"))
        self._answers[key] += 1
        self._open -= 1
        self._tokens += report["tokens"] if labels["stage"] == "load" else 0
        self._deployment.record(EventKind.REQUEST, **labels, engine=engine, **result.fields)

    def _end_round(self, number: int) -> None:
        done, following = self._rounds[number], self._rounds[number + 1 : number + 2]
        self._sent += sum(labels["stage"] == "load" for own in done.by_engine for _, labels in own)
        if done.pattern is not None and not (following and following[0].pattern == done.pattern):
            seconds = round(self._deployment.now() - (self._pattern_began or 0), 6)
            self._deployment.record(
                EventKind.PATTERN_DONE,
                pattern=done.pattern,
                seconds=seconds,
                sent=self._sent,
                tokens=self._tokens,
            )
            self._pattern_began, self._sent, self._tokens = None, 0, 0
        if following:
            self._begin_round(number + 1)
        else:
            self._last_progress += LAST_PAUSE


class ScriptStages(Stages):
    """The stages of a user's script. Its log shows its progress, and its exit that it is done."""

    def __init__(self, deployment: Deployment, case: Case, used: list[Gpu]) -> None:
        super().__init__(deployment, case, used)
        self._is_finished = False
        self._crashed_at: float | None = None
        deployment.on_line, deployment.on_top_exit = self._on_line, self._finish
        deployment.awaited_words = required_words(ENGINE_UP.pattern) or {""}

    async def _work(self) -> float | None:
        if await self._start(self._until(lambda: self._has_answered or self._is_over())):
            await self._unless_stalled(self._until(self._is_over), self._last_output, lambda: 0)
        return self._scenario.timeouts.shutdown if self._is_finished else None

    def _alarms(self) -> list[asyncio.Event]:
        return [self._deployment.broken]

    def _last_output(self) -> float:
        return self._deployment.last_output_time

    def _is_over(self) -> bool:
        now = self._deployment.now()
        if self._crashed_at is None and self._deployment.has_fatal_error:
            self._crashed_at = now
        return self._is_finished or now - (self._crashed_at or now) > _SCRIPTS_OWN_END

    def _on_line(self, line: Line) -> None:
        evidence = TopologyEvidence()  # the detector's may come only after the script's exit
        for part in parse_line(line.text):
            evidence.feed(part, Process(line.node, line.pid))
        if evidence.has_engine_come_up and not self._has_answered:
            self._deployment.record(EventKind.LISTENING)
            self._note_ready()

    def _finish(self, code: int | None) -> None:
        self._is_finished = True
        if self._has_answered and code == 0:
            self._deployment.record(EventKind.LOAD_DONE)
        self._deployment.record(EventKind.FINISHED, code=code)
