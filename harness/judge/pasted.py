"""The verdict on a log alone. It passes only on evidence that vLLM came up and stayed well."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from harness.dialect import markers
from harness.judge.causes import independent_causes, mark_consequences
from harness.judge.conclusion import conclude
from harness.judge.doubts import Doubt, doubts
from harness.judge.problem import Problem
from harness.judge.triage import triage
from harness.judge.verdict import Check, LastStep, Outcome, Status, Verdict
from harness.kinds import Kind, Phase
from harness.logs.detector import Detector
from harness.logs.findings import Finding
from harness.logs.rules import RuleBook
from harness.logs.timeline import Stage, Timeline
from harness.pasted.lines import LogSet
from harness.pasted.roster import PastedRoster
from harness.pasted.source import Source
from harness.pasted.split import Splitter

# Worth an answer even where the excerpt never says that it is vLLM's.
_OF_GPUS = {
    *(Kind.ILLEGAL_MEMORY_ACCESS, Kind.DEVICE_ASSERT, Kind.CUDA_ERROR, Kind.GPU_OOM),
    *(Kind.NCCL_ERROR, Kind.COLLECTIVE_TIMEOUT, Kind.DEVICE_OVERLAP, Kind.GPU_HARDWARE),
    *(Kind.CUDA_GRAPH_CAPTURE, Kind.KV_CACHE_TOO_SMALL, Kind.KV_TRANSFER),
}
_VLLMS_WORDS = re.compile(
    r"(?i)vllm|api_server\.py|Engine ?(?:Core|Dead|process|iteration)|WorkerProc"
)
_RANK_FILE = re.compile(r"rank(\d{1,5})\.log(?:\.gz)?")
_CHECKS: dict[Phase, Check] = {
    "startup": Check.STARTUP,
    "serving": Check.LOAD,
    "shutdown": Check.SHUTDOWN,
}


def judge_logs(
    sources: Sequence[Source],
    rules: RuleBook,
    splitter: Splitter | None = None,
    is_strict: bool = False,
) -> tuple[Verdict, PastedRoster]:
    story = PastedStory(sources, rules, splitter, is_strict)
    problems, remarks = story.problems, story.remarks
    if not story.is_vllm:
        problems, remarks = [], sorted([*problems, *remarks], key=lambda problem: problem.time)
    mark_consequences(problems)
    causes = independent_causes(problems, remarks)
    verdict = conclude(story, causes, problems, remarks)
    verdict.vllm_version = story.roster.version
    if step := story.timeline.last_step:
        verdict.last_step = LastStep(step[0], step[1].number, story.file_of(step[1].node))
    damage = next((source.damage for source in sources if source.damage), None)
    if causes:
        verdict.reason = damage
    elif doubt := (damage, []) if damage else story.doubt():
        verdict.outcome = Outcome.UNKNOWN
        verdict.reason, verdict.next_steps = doubt
    if not causes and (prose := story.error_in_prose):
        hint = f"An error is named at line {prose.number}, outside the code blocks: add its log."
        verdict.next_steps.insert(0, hint)
    verdict.checks = _checks(verdict, story)
    return verdict, story.roster


class PastedStory:
    def __init__(
        self, sources: Sequence[Source], rules: RuleBook, splitter: Splitter | None, is_strict: bool
    ):
        self.roster = PastedRoster()
        self._logs = LogSet(sources, rules)
        self.timeline = Timeline(self._logs.label_of)
        self.detector = Detector(self.roster, rules, self.timeline)
        self._mentions_vllm = False
        for entry in self._logs.entries(skim=splitter is None):
            process = self.detector.feed_line(entry.line)
            self.roster.is_settled = self.detector.has_crashed
            if not (self.timeline.is_vllm or self._mentions_vllm):
                self._mentions_vllm = _VLLMS_WORDS.search(entry.line.text) is not None
            if splitter:
                splitter.add(process, entry.raw)
        self.roster.ranks_by_node = {
            process.node: int(found[1])
            for process in self.roster.processes
            if (
                found := _RANK_FILE.fullmatch(
                    PurePath(self._logs.source_of(process.node).name).name
                )
            )
        }
        self.error_in_prose = self._logs.error_in_prose
        self.problems, self.remarks = triage(self.detector.findings, self.timeline, is_strict)

    @property
    def is_vllm(self) -> bool:
        if self.timeline.is_vllm or any(process.name for process in self.roster.processes):
            return True
        if self._mentions_vllm:
            return bool(self.problems)
        findings = [problem.finding for problem in self.problems if problem.finding]
        return any(found.kind in _OF_GPUS or found.torch_rank is not None for found in findings)

    def file_of(self, node: int) -> str | None:
        return self._logs.source_of(node).name if len(self._logs.sources) > 1 else None

    def container_of(self, node: int) -> str | None:
        return self._logs.container_of(node)

    def phase_of(self, problem: Problem) -> Phase | None:
        finding = problem.finding
        if finding is None:  # a silence
            return "serving" if self.timeline.life.has_started else "startup"
        order, stage, life = finding.moment
        if stage is Stage.STOPPING and life.has_started and not self._failed_before_stop(finding):
            return "shutdown"
        if phase := _phase_by_stack(finding):
            # Starting a model can be part of serving one, as with an adapter.
            return "serving" if stage is Stage.SERVING and life.is_server else phase
        if life.has_started:
            return "startup" if stage is Stage.STARTUP and order < life.came_up else "serving"
        # The log may lack the lines that showed the server up. Later stacks then tell.
        others = (p.finding for p in self.problems if p.finding and p.finding.moment.life is life)
        others = (found for found in others if stage is not Stage.STARTUP or not _is_in_stop(found))
        by_others = next(filter(None, map(_phase_by_stack, others)), None)
        is_starting = stage is Stage.STARTUP and not self.timeline.is_headless
        by_kind: Phase | None = "serving" if finding.kind is Kind.KV_TRANSFER else None
        return by_others or ("startup" if is_starting else by_kind)

    def doubt(self) -> Doubt | None:
        if self._logs.is_blank:
            return "the log is empty", []
        if not self.is_vllm:
            return "this does not look like a log of vLLM", []
        return next(doubts(self.timeline, self._logs, self.remarks), None)

    def _failed_before_stop(self, finding: Finding) -> bool:
        moments = (problem.finding.moment for problem in self.problems if problem.finding)
        return any(m.life is finding.moment.life and m.stage is not Stage.STOPPING for m in moments)


def _is_in_stop(finding: Finding) -> bool:
    return finding.moment.stage is Stage.STOPPING


def _phase_by_stack(finding: Finding) -> Phase | None:
    if finding.rule and finding.rule.phase:
        return finding.rule.phase
    if markers.STARTING.search(finding.stack):
        return "startup"
    return "serving" if markers.SERVING.search(finding.stack) else None


def _checks(verdict: Verdict, story: PastedStory) -> dict[Check, Status]:
    """No log shows that a stop left nothing behind, so that check never passes here."""
    checks = dict.fromkeys(Check, Status.NOT_RUN)
    cause, life = verdict.root_cause, story.timeline.life
    if verdict.outcome is Outcome.UNKNOWN:
        return checks
    phase = cause.phase if cause else "shutdown"
    if phase in ("serving", "shutdown"):
        checks[Check.STARTUP] = Status.PASSED
    if phase == "shutdown" and life.has_served:
        checks[Check.LOAD] = Status.PASSED
    if not verdict.cause_is_missing:
        checks[Check.ILLEGAL_MEMORY_ACCESS] = Status.PASSED
    for failure in verdict.causes if cause else []:
        if failure.phase:
            is_machines = failure is cause and verdict.outcome is Outcome.ERROR
            checks[_CHECKS[failure.phase]] = Status.ERROR if is_machines else Status.FAILED
    if any(problem.kind is Kind.ILLEGAL_MEMORY_ACCESS for problem in story.problems):
        checks[Check.ILLEGAL_MEMORY_ACCESS] = Status.FAILED
    return checks
