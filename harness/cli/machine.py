"""vllm-harness doctor and clean"""

import os
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

from harness.backends.host.leftovers import remove_abandoned
from harness.cli import common
from harness.core.text import printable, progress
from harness.doctor.machine import DoctorLine, examine
from harness.doctor.self_test import TargetTests, write_archive
from harness.run.placement import backend_for, choose_device
from harness.scenario.options import BACKENDS
from harness.scenario.settings import Settings, require_launches

_NEEDED_FOR_TRIALS = ("device", *BACKENDS, "leases", "target", "results", "all-reduce")
_GPU_TEST_SECONDS = 9 * 60  # which leaves a minute for the last stop and the archive


def clean(options: Namespace) -> int:
    containers, processes, folders = remove_abandoned()
    settings = common.settings(options)
    remote = backend_for(settings, choose_device(settings)).clean()
    if options.json:
        found = {"containers": containers, "processes": processes, "folders": folders}
        common.print_json(found | ({"remote": remote} if remote else {}))
    else:
        done = [f"ended process {pid}" for pid in processes]
        done += [f"removed {name}" for name in containers + folders + remote]
        print(printable("\n".join(done) or "nothing to remove"))
    return 0


def doctor(options: Namespace) -> int:
    settings = common.settings(options)
    if options.gpu_test or options.self_test:
        require_launches(settings, "this test")
    if settings.url:
        from harness.cli.running_server import examine_server  # slow to import

        findings = _shown(examine_server(settings), options)
    elif options.gpu_test:
        findings = _gpu_test(options, settings, options.gpu_test)
    else:
        findings = _shown(_findings(options, settings), options)
    if options.json:
        common.print_json(_as_json(findings))
    return 0 if _as_json(findings)["ok"] else 3


def _findings(options: Namespace, settings: Settings) -> Iterator[DoctorLine]:
    yield from (seen := list(examine(common.project(), settings)))
    if options.quick:
        return
    if obstacle := _obstacle(seen):
        yield DoctorLine("all-reduce", "warning", obstacle)
        return
    trials = TargetTests(settings)
    yield (collective := trials.all_reduce())
    if options.self_test and (obstacle := _obstacle([collective])):
        yield DoctorLine("self-test", "warning", obstacle)
    elif options.self_test:
        yield from trials.self_test()


def _gpu_test(options: Namespace, settings: Settings, file: Path) -> list[DoctorLine]:
    """Runs all tests that need a real GPU, and packs their recordings into `file`."""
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
        findings += _shown([DoctorLine("gpu-test", "error", obstacle)], options)
    else:
        trials = TargetTests(settings)
        findings += _shown([trials.all_reduce()], options)
        findings += _shown(trials.gpu_test(), options)
        results = trials.folder
    write_archive(file, results, _as_json(findings))
    progress(f"Wrote {file} ({file.stat().st_size / 1e3:,.0f} kB)")
    return findings


def _shown(findings: Iterable[DoctorLine], options: Namespace) -> list[DoctorLine]:
    """Prints each finding as it comes, and returns them all."""
    shown = []
    for finding in findings:
        shown.append(finding)
        if not options.json:
            print(printable(f"{finding.status:<8}{finding.name:<10} {finding.detail}"), flush=True)
    return shown


def _as_json(findings: list[DoctorLine]) -> dict[str, object]:
    is_fit = all(finding.status != "error" for finding in findings)
    return {"ok": is_fit, "checks": [asdict(finding) for finding in findings]}


def _obstacle(seen: list[DoctorLine]) -> str | None:
    """Says which earlier error rules out the tests that launch something, if any does."""
    broken = [one.name for one in seen if one.status == "error" and one.name in _NEEDED_FOR_TRIALS]
    return f"not tried, for the error of {broken[0]}" if broken else None
