"""What --dry-run and doctor say with --url. Neither sends the server any work."""

import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from harness.analysis.checks.running_server import NO_LOG, OUT_OF_SIGHT
from harness.analysis.reports.failures import row
from harness.cli import common
from harness.core.errors import CannotRunHere, MachineError
from harness.core.server_url import ServerUrl
from harness.core.text import counted, printable, progress, shorten
from harness.doctor.machine import DoctorLine
from harness.run.dry_run import ERROR, SKIPPED, WOULD_RUN
from harness.run.environment import masker_for
from harness.run.load.command import require_programs
from harness.run.running_server.exercise import look_at
from harness.run.running_server.logs import names_of_logs
from harness.run.running_server.scope import scope_of
from harness.scenario.cases import Case
from harness.scenario.settings import Settings


def dry_run_at(options: Namespace, cases: Sequence[Case], settings: Settings) -> int:
    """Prints what each case would send and leave out, without asking the server."""
    described = [masker_for(case.scenario).value(_describe(case, settings)) for case in cases]
    show = progress if options.json else print
    for case in described:
        show(printable("\n".join(_in_words(case))))
    outcomes = [case["outcome"] for case in described]
    show(f"{outcomes.count(WOULD_RUN)} of {len(cases)} would run. Nothing was sent.")
    if options.json:
        common.print_json({"dry_run": True, "cases": described, "downloads": []})
    return 3 if ERROR in outcomes or WOULD_RUN not in outcomes else 0


def _describe(case: Case, settings: Settings) -> dict[str, Any]:
    found: dict[str, Any] = {"case": case.id, "outcome": WOULD_RUN, "reason": None}
    found |= {"launches": [], "downloads": [], "reservation": None, "side": None}
    try:
        scope = scope_of(case)
        require_programs(scope.case)
    except (CannotRunHere, MachineError) as error:
        outcome = SKIPPED if isinstance(error, CannotRunHere) else ERROR
        return found | {"outcome": outcome, "reason": str(error)}
    scenario, logs = scope.case.scenario, names_of_logs(settings)
    sends = [f"the {load.pattern} load" for load in scenario.load]
    sends += [name for name in ("outputs", "accuracy") if getattr(scenario, name)]
    return found | {
        "url": ServerUrl.parse(settings.url or "").base,
        "sends": sends,
        "logs": logs,
        "not_run": OUT_OF_SIGHT | scope.left_out | ({} if logs else NO_LOG),
    }


def _in_words(case: dict[str, Any]) -> Iterator[str]:
    if case["outcome"] != WOULD_RUN:
        yield f"{case['outcome'].upper()} {case['case']}: {case['reason']}"
        return
    yield f"WOULD RUN {case['case']} at {case['url']}"
    yield "  " + row("sends", ", ".join(case["sends"]))
    yield from ("  " + row("follows", name) for name in case["logs"])
    yield from ("  " + row("not run", f"{name}: {why}") for name, why in case["not_run"].items())


def examine_server(settings: Settings) -> Iterator[DoctorLine]:
    url = ServerUrl.parse(settings.url or "")
    masked = masker_for(also=url.secrets).text
    try:
        facts, doubt = look_at(url)
    except MachineError as error:
        yield DoctorLine("server", "error", masked(str(error)))
    else:
        models = shorten(", ".join(model.name for model in facts.models), 200)
        yield DoctorLine("server", "ok", masked(f"vLLM {facts.version} at {url.base}: {models}"))
        engines = counted(len(facts.engines) or 1, "DP engine")
        state = f"{engines}, {'with requests of other clients' if facts.is_busy else 'idle'}"
        yield DoctorLine("metrics", "warning" if doubt or facts.is_busy else "ok", doubt or state)
    for name in settings.server_logs:
        is_readable = os.path.isfile(name) and os.access(name, os.R_OK)
        detail = name if is_readable else f"cannot read {name}"
        yield DoctorLine("log", "ok" if is_readable else "error", detail)
    for command in names_of_logs(settings)[len(settings.server_logs) :]:
        yield DoctorLine("log", "warning", masked(f"only a run tries `{command}`"))
