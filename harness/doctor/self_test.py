"""What `doctor` tries in the target, and the zip file of its recordings."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.analysis.checks.preflight import Collective, assess_folder
from harness.analysis.reports.attempt import Attempt
from harness.analysis.reports.failures import summary
from harness.analysis.reports.terminal import headline, kernel_in_words
from harness.core.kinds import Kind
from harness.core.recording.format import DUMPS, MANIFEST, PREFLIGHT, EventKind, Manifest
from harness.core.recording.redaction import Redactor
from harness.core.verdict import Outcome, Verdict
from harness.doctor.machine import Answer, DoctorLine
from harness.run.environment import masker_for
from harness.run.evidence.instruments import DRIVERS
from harness.run.manifest import made_by
from harness.run.placement import backend_for, choose_device
from harness.run.results import ResultsFolder
from harness.run.runner import Runner
from harness.scenario.cases import Case, load_cases
from harness.scenario.inheritance import bundled_folder
from harness.scenario.schema import Scenario
from harness.scenario.settings import Settings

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

CHECKS = "doctor.json"


class TargetTests:
    """What `doctor` runs in the target: a plain all-reduce, and faults that it plants.

    Their recordings are kept apart, so that no planted fault enters the history.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self._device = settings, choose_device(settings)
        self._results = ResultsFolder(settings.results / "doctor")
        backend = backend_for(settings, self._device)
        is_whole_host = self._device == "cuda" and backend.is_this_host
        self._gpus = backend.capacity() if is_whole_host else None

    def all_reduce(self) -> DoctorLine:
        ranks = 2 if self._gpus is None or self._settings.share_gpu else self._gpus
        case = _case("all-reduce", parallel={"dp": ranks})
        recording = self._runner(self._settings).all_reduce(case)
        found, part = assess_folder(recording, None), recording.part(PREFLIGHT)
        if not (found and part):
            if skipped := recording.first(EventKind.SKIPPED):
                return DoctorLine(case.id, "warning", f"not tried: {skipped.fields['reason']}")
            errors = recording.all(EventKind.MACHINE_ERROR)
            return DoctorLine(
                case.id, "error", errors[0].fields["message"] if errors else _TOO_LATE
            )
        if not found.passed:
            whose = f"the machine is at fault: {found.summary}. {found.fix}" if found.fix else None
            return DoctorLine(case.id, "error", f"{whose or found.summary + '.'} See {part.folder}")
        risks = [f"; but {fault.cause}. {fault.fix}" for fault in Collective(part).faults()]
        return DoctorLine(case.id, "warning" if risks else "ok", found.summary + "".join(risks))

    def self_test(self) -> Iterator[DoctorLine]:
        shares = self._settings.share_gpu or self._gpus == 1
        runner = self._runner(self._settings.model_copy(update={"share_gpu": shares}))
        for name in _PLANTED:
            yield self._plant(name, runner)

    def gpu_test(self) -> Iterator[DoctorLine]:
        """Runs what only a real GPU can show, the most important first since time may run out."""
        runner = self._runner(self._settings)
        # The other planted kernel gets its dump from a rerun, which takes a second start.
        with_dumps = self._runner(self._settings.model_copy(update={"core_dumps": True}))
        for name in _OF_THE_GPU_TEST:
            if runner.is_past_deadline:
                yield DoctorLine(name, "error", _TOO_LATE)
            elif name in _PLANTED:
                yield self._plant(name, with_dumps if name == "graph" else runner)
            else:
                yield _as_healthy(name, runner.run(_healthy_case(name)))

    @property
    def folder(self) -> Path:
        return self._results.folder

    def _plant(self, name: str, runner: Runner) -> DoctorLine:
        fault, mode, kind = _PLANTED[name]
        if fault == "kernel" and self._device == "cpu":
            return DoctorLine(name, "warning", "not tried: a kernel's fault needs a GPU")
        attempt = runner.run(planted_case(name, fault, mode, self._device))
        status, detail = _how_it_was_caught(attempt.verdict, kind)
        return DoctorLine(name, status, f"{detail}. See {attempt.folder}")

    def _runner(self, settings: Settings) -> Runner:
        return Runner(settings, self._device, self._results, backend_for(settings, self._device))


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


def _as_healthy(name: str, attempt: Attempt) -> DoctorLine:
    verdict = attempt.verdict
    if verdict.outcome is not Outcome.PASSED:
        return DoctorLine(name, "error", f"{headline(attempt)}. See {attempt.folder}")
    known = "".join(f", with {finding.name}" for finding in verdict.known_findings)
    return DoctorLine(name, "ok", f"passed in {attempt.seconds:.0f} s{known}")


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


def write_archive(file: Path, results: Path | None, checks: object) -> None:
    """Zips the checks and the run's folder `results`, redacted so that they can be published."""
    texts = {CHECKS: json.dumps(checks, indent=2)} | (_texts_in(results) if results else {})
    manifests: list[Manifest] = [
        json.loads(text) for name, text in texts.items() if Path(name).name == MANIFEST
    ]
    packages = [manifest.get("target", {}).get("packages", {}) for manifest in manifests]
    versions = {version.partition("+")[0] for own in packages for version in own.values()}
    redactor = Redactor(masker_for(), [], versions)
    maker = made_by()
    for kind, name in (("user", maker["user"]), ("host", maker["host"])):
        redactor.know(kind, name)
        redactor.know(kind, name.partition(".")[0])
    for text in texts.values():
        redactor.learn(text)
    with zipfile.ZipFile(file, "x", zipfile.ZIP_DEFLATED) as packed:
        for name, text in texts.items():
            packed.writestr(name, redactor.text(text))


def _texts_in(results: Path) -> dict[str, str]:
    """Reads a run's files. Core dumps cannot be redacted, so only cuda-gdb's output is taken."""
    files = (file for file in sorted(results.rglob("*")) if file.is_file())
    return {
        str(file.relative_to(results)): file.read_bytes().decode(errors="replace")
        for file in files
        if file.parent.name != DUMPS or file.suffix == ".txt"
    }
