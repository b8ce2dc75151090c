"""vllm-harness doctor"""

import os
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

from harness.cli import common
from harness.doctor.archive import write_archive
from harness.doctor.machine import examine
from harness.doctor.observation import Observation
from harness.doctor.trials import Trials
from harness.settings import Settings
from harness.text import printable, progress

_NEEDED_FOR_TRIALS = ("device", "docker", "slurm", "leases", "target", "results", "all-reduce")
_GPU_TEST_SECONDS = 9 * 60  # which leaves a minute for the last stop and the archive


def doctor(options: Namespace) -> int:
    settings = common.settings(options)
    if options.gpu_test:
        findings = _gpu_test(options, settings, options.gpu_test)
    else:
        findings = _shown(_findings(options, settings), options)
    if options.json:
        common.print_json(_as_json(findings))
    return 0 if _as_json(findings)["ok"] else 3


def _findings(options: Namespace, settings: Settings) -> Iterator[Observation]:
    yield from (seen := list(examine(common.project(), settings)))
    if options.quick:
        return
    if obstacle := _obstacle(seen):
        yield Observation("all-reduce", "warning", obstacle)
        return
    trials = Trials(settings)
    yield (collective := trials.all_reduce())
    if options.self_test and (obstacle := _obstacle([collective])):
        yield Observation("self-test", "warning", obstacle)
    elif options.self_test:
        yield from trials.self_test()


def _gpu_test(options: Namespace, settings: Settings, file: Path) -> list[Observation]:
    common.refuse(
        {
            f"{file} exists already; name another file": os.path.lexists(file),
            f"cannot write to the folder {file.parent}": not os.access(file.parent, os.W_OK),
            "--gpu-test needs the cuda device": options.device == "cpu",
        }
    )
    own = {"device": "cuda", "share_gpu": True, "tiny": True, "deadline": _GPU_TEST_SECONDS}
    settings, results = settings.model_copy(update=own), None
    findings = _shown(examine(common.project(), settings), options)
    if obstacle := _obstacle(findings):
        findings += _shown([Observation("gpu-test", "error", obstacle)], options)
    else:
        trials = Trials(settings)
        findings += _shown([trials.all_reduce()], options)
        findings += _shown(trials.gpu_test(), options)
        results = trials.folder
    write_archive(file, results, _as_json(findings))
    progress(f"Wrote {file} ({file.stat().st_size / 1e3:,.0f} kB)")
    return findings


def _shown(findings: Iterable[Observation], options: Namespace) -> list[Observation]:
    """Prints each as it comes."""
    shown = []
    for finding in findings:
        shown.append(finding)
        if not options.json:
            print(printable(f"{finding.status:<8}{finding.name:<10} {finding.detail}"), flush=True)
    return shown


def _as_json(findings: list[Observation]) -> dict[str, object]:
    is_fit = all(finding.status != "error" for finding in findings)
    return {"ok": is_fit, "checks": [asdict(finding) for finding in findings]}


def _obstacle(seen: list[Observation]) -> str | None:
    broken = [one.name for one in seen if one.status == "error" and one.name in _NEEDED_FOR_TRIALS]
    return f"not tried, for the error of {broken[0]}" if broken else None
