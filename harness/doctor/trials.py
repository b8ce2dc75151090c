"""What `doctor` tries in the target: a plain all-reduce, and faults that it plants."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.deploy.placement import choose_device
from harness.doctor.observation import Answer, Observation
from harness.evidence.instruments import DRIVERS
from harness.judge.collective import Collective
from harness.judge.preflight import assess_folder
from harness.judge.verdict import Outcome, Verdict
from harness.kinds import Kind
from harness.record.format import PREFLIGHT, EventKind
from harness.report.attempt import Attempt
from harness.report.evidence import kernel_in_words
from harness.report.failures import summary
from harness.report.results import Results
from harness.report.terminal import headline
from harness.run.preparer import placer_for
from harness.run.runner import Runner
from harness.scenario.cases import Case, load_cases
from harness.scenario.inheritance import bundled_folder
from harness.scenario.schema import Scenario
from harness.settings import Settings

_TOO_LATE = "not tried, since the time had run out"
_TRIGGER = 77  # prompt tokens; no warm-up has such a batch
_STALL = {"hang": 30}  # seconds; the kernel has to be compiled first, and so gets the default
_PLANTED = {
    "eager": ("kernel", "eager", Kind.ILLEGAL_MEMORY_ACCESS),
    "graph": ("kernel", "graph", Kind.ILLEGAL_MEMORY_ACCESS),
    "hang": ("hang", "eager", Kind.HANG),
    "leak": ("leak", "eager", Kind.RESOURCE_LEAK),
}
_OF_THE_GPU_TEST = (
    "dp2_ep[graph]",
    "tp1[graph]",
    "eager",
    "tp2[graph]",
    "graph",
    "hang",
    "offline",
)


class Trials:
    def __init__(self, settings: Settings) -> None:
        """Their recordings are kept apart, so that no planted fault enters the history."""
        self._settings, self._device = settings, choose_device(settings)
        self._results = Results(settings.results / "doctor")
        is_whole_host = self._device == "cuda" and settings.runtime != "slurm"
        self._gpus = placer_for(settings, self._device).capacity() if is_whole_host else None

    def all_reduce(self) -> Observation:
        ranks = 2 if self._gpus is None or self._settings.share_gpu else self._gpus
        case = _case("all-reduce", parallel={"dp": ranks})
        recording = self._runner(self._settings).all_reduce(case)
        found, part = assess_folder(recording, None), recording.part(PREFLIGHT)
        if not (found and part):
            if skipped := recording.first(EventKind.SKIPPED):
                return Observation(case.id, "warning", f"not tried: {skipped.fields['reason']}")
            errors = recording.all(EventKind.MACHINE_ERROR)
            return Observation(
                case.id, "error", errors[0].fields["message"] if errors else _TOO_LATE
            )
        if not found.passed:
            whose = f"the machine is at fault: {found.summary}. {found.fix}" if found.fix else None
            return Observation(
                case.id, "error", f"{whose or found.summary + '.'} See {part.folder}"
            )
        risks = [f"; but {fault.cause}. {fault.fix}" for fault in Collective(part).faults()]
        return Observation(case.id, "warning" if risks else "ok", found.summary + "".join(risks))

    def self_test(self) -> Iterator[Observation]:
        shares = self._settings.share_gpu or self._gpus == 1
        runner = self._runner(self._settings.model_copy(update={"share_gpu": shares}))
        for name in _PLANTED:
            yield self._plant(name, runner)

    def gpu_test(self) -> Iterator[Observation]:
        """What only a real GPU can show. What matters most comes first, since time may run out."""
        runner = self._runner(self._settings)
        # The other planted kernel gets its dump from a rerun, which takes a second start.
        with_dumps = self._runner(self._settings.model_copy(update={"core_dumps": True}))
        for name in _OF_THE_GPU_TEST:
            if runner.is_past_deadline:
                yield Observation(name, "error", _TOO_LATE)
            elif name in _PLANTED:
                yield self._plant(name, with_dumps if name == "graph" else runner)
            else:
                yield _as_healthy(name, runner.run(_healthy_case(name)))

    @property
    def folder(self) -> Path:
        return self._results.folder

    def _plant(self, name: str, runner: Runner) -> Observation:
        fault, mode, kind = _PLANTED[name]
        if fault == "kernel" and self._device == "cpu":
            return Observation(name, "warning", "not tried: a kernel's fault needs a GPU")
        attempt = runner.run(planted_case(name, fault, mode, self._device))
        status, detail = _how_it_was_caught(attempt.verdict, kind)
        return Observation(name, status, f"{detail}. See {attempt.folder}")

    def _runner(self, settings: Settings) -> Runner:
        return Runner(settings, self._device, self._results, placer_for(settings, self._device))


def planted_case(name: str, fault: str, mode: str, device: str) -> Case:
    return _case(
        f"planted-{name}",
        parallel={"tp": 2},
        mode=mode,
        args={"worker-cls": "planted_worker.Worker"},
        env={
            "PYTHONPATH": str(DRIVERS / "plant"),
            "PLANTED_FAULT": fault,
            "PLANTED_DEVICE": device,
            "PLANTED_PROMPT_TOKENS": str(_TRIGGER),
        },
        load={"requests": 1, "prompt_tokens": _TRIGGER, "output_tokens": 8},
        timeouts={"stall": _STALL[fault]} if fault in _STALL else {},
    )


def _healthy_case(name: str) -> Case:
    if name == "offline":  # with one rank, since only a server's ranks can share a GPU
        return _case(name, entrypoint="offline", mode="eager")
    cases = load_cases(bundled_folder() / f"{name.partition('[')[0]}.yaml")
    return next(case for case in cases if case.id == name)


def _as_healthy(name: str, attempt: Attempt) -> Observation:
    verdict = attempt.verdict
    if verdict.outcome is not Outcome.PASSED:
        return Observation(name, "error", f"{headline(attempt)}. See {attempt.folder}")
    known = "".join(f", with {finding.name}" for finding in verdict.known_findings)
    return Observation(name, "ok", f"passed in {attempt.seconds:.0f} s{known}")


def _case(name: str, **keys: Any) -> Case:
    return Case(name, Path(__file__), Scenario.model_validate({"model": "tiny-dense", **keys}))


def _how_it_was_caught(verdict: Verdict, kind: Kind) -> Answer:
    root, kernel, hang = verdict.root_cause, verdict.kernel, verdict.hang
    if verdict.outcome is not Outcome.FAILED or root is None:
        reason = summary(root) if root else verdict.reason or "it passed"
        return "error", f"the planted fault was not caught: {reason}"
    # A stop can have flaws of vLLM's own, which come before a leak shows.
    failures = [root, *verdict.other_failures] if kind is Kind.RESOURCE_LEAK else [root]
    if leak := next((f for f in failures if f.kind is kind and "planted-" in f.message), None):
        return "ok", f"caught: {summary(leak)}"
    if kind is Kind.RESOURCE_LEAK or (root.kind, root.rank) != (kind, 1):
        return "error", f"{kind} was planted on rank 1, but the verdict is {summary(root)}"
    if kernel and "planted_out_of_bounds" in (kernel.name or "") and kernel.rank == 1:
        return "ok", f"caught, and named: {kernel_in_words(kernel)}"
    if hang and kind is Kind.HANG and "planted_hang" in (place := hang.groups[0].place or ""):
        return "ok", f"caught on rank 1, in {place}"
    found = [kernel_in_words(kernel)] if kernel else []
    why = "; ".join([*found, *verdict.evidence_notes]) or "no rerun was allowed"
    return "warning", f"caught on rank 1, but not traced to its place: {why}"
