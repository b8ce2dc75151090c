"""The check of outputs under load: a probe must get the answer that the idle server gave."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.analysis.checks.outputs import has_a_sampler
from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun
from harness.core.kinds import Kind
from harness.core.probe_comparison import ProbeComparison, WrongProbe
from harness.core.recording.format import EventKind, RequestEvent
from harness.core.recording.reader import Recording
from harness.core.text import counted
from harness.core.verdict import Check, UnderLoadFigures

_ONCE = "A difference did not repeat, and so does not count: "


def under_load_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds wrong answers under load, and a check that was asked for and could not fail."""
    return (problem for problem, fails in _findings(run) if fails)


def under_load_notes(run: RecordedRun) -> list[str]:
    """Returns the differences that did not fail the case."""
    return [problem.message for problem, fails in _findings(run) if not fails]


def pattern_with_wrong_outputs(recording: Recording) -> int | None:
    if not (keys := recording.manifest["scenario"].get("outputs")):
        return None
    repeated = ProbeComparison(recording.all(EventKind.REQUEST), keys["tolerance"]).repeated
    return repeated[0].answer.fields["pattern"] if repeated else None


def under_load_figures(run: RecordedRun) -> UnderLoadFigures | None:
    if not ((compared := _compared(run)) and compared.probes):
        return None
    rounds = [event.fields["preemptions"] for event in run.recording.all(EventKind.PROBED)]
    return UnderLoadFigures(
        probes=len(compared.probes),
        cached=sum(probe.fields["is_cached"] for probe in compared.probes),
        tokens=sum(found.tokens for found in compared.matches),
        near_ties=sum(found.has_near_tie for found in compared.matches),
        largest_difference=round(max(found.largest_difference for found in compared.matches), 5),
        spread=round(compared.spread, 5),
        tolerance=round(compared.tolerance, 5),
        most_in_flight=_in_flight(run, compared.probes),
        preemptions=None if None in rounds else sum(filter(None, rounds)),
    )


def _mode(run: RecordedRun) -> str:
    """Returns `outputs.under_load`, which older recordings do not have."""
    return str((run.scenario_keys.get("outputs") or {}).get("under_load", "off"))


def _compared(run: RecordedRun) -> ProbeComparison | None:
    if _mode(run) == "off" or run.pooling_api:
        return None
    requests = run.recording.all(EventKind.REQUEST) if has_a_sampler(run) else []
    return ProbeComparison(requests, run.scenario_keys["outputs"]["tolerance"])


def _findings(run: RecordedRun) -> Iterator[tuple[Problem, bool]]:
    """Yields all that was found, each with whether it fails the case."""
    if not (compared := _compared(run)):
        return
    is_asked = _mode(run) == "fail"
    counts = is_asked or run.manifest["strict"]
    advice = "" if counts else "; `outputs.under_load: fail` makes this a failure"
    if compared.repeated:
        problem = _problem(run, compared, compared.repeated[0])
        problem.message += "" if compared.beyond_rounding else advice
        yield problem, counts or bool(compared.beyond_rounding)
    elif compared.wrong:
        problem = _problem(run, compared, compared.wrong[0])
        problem.message = _ONCE + problem.message
        yield problem, False
    if not compared.repeated and (pairs := compared.wrong_pairs):
        yield _pairs_finding(run, pairs, counts, advice)
    for engine, flaws in compared.disagreements():
        # Alone, like engines compute alike, so no rounding moves most of their answers.
        is_most = 2 * len(flaws) > sum(own == engine for own, _ in compared.idle)
        message = (
            f"DP engines answer differently when idle; engine {engine} differs from engine 0 in "
            f"{counted(len(flaws), 'answer')}, first for {flaws[0]}{'' if is_most else advice}"
        )
        yield Problem(Kind.WRONG_OUTPUT, run.ready, message, check=Check.LOAD), counts or is_most
    if (is_asked or compared.idle) and run.load_done < math.inf and not compared.repeated:
        for reason in _why_unchecked(run, compared):
            message = f"the output under load is not checked: {reason}"
            error = Problem(Kind.MACHINE, run.load_done, message, is_machine=True, check=Check.LOAD)
            yield replace(error, is_unchecked=True), is_asked
        if is_asked and compared.probes and _in_flight(run, compared.probes) < 2:
            # A load of one request at a time is the scenario's choice, and a step of shrinking.
            message = "outputs were not checked among other requests, since no probe met one"
            yield Problem(Kind.MACHINE, run.load_done, message), False


def _pairs_finding(
    run: RecordedRun, pairs: Sequence[WrongProbe], counts: bool, advice: str
) -> tuple[Problem, bool]:
    first, engine = pairs[0], pairs[0].answer.fields["engine"]
    where = "" if engine is None else f" on DP engine {engine}"
    message = (
        f"outputs of two requests at a time differ from those alone; in "
        f"{counted(len(pairs), 'answer')}, first for {_which(first)}{where}: {first.how}"
    )
    is_leak = any(pair.is_leak for pair in pairs)
    repeats = len({pair.answer.fields["prompt"] for pair in pairs}) > 1
    if not is_leak:
        message = message + advice if repeats else _ONCE + message
    problem = Problem(Kind.WRONG_OUTPUT, first.answer.time, message, check=Check.LOAD)
    return problem, is_leak or (counts and repeats)


def _which(probe: WrongProbe) -> str:
    fields = probe.answer.fields
    return "a long prompt" if "marker" in fields else f"prompt {fields['prompt'] + 1}"


def _why_unchecked(run: RecordedRun, compared: ProbeComparison) -> Iterator[str]:
    if not has_a_sampler(run):
        yield "on simulated GPUs, answers have no meaning"
    elif not compared.probes:
        yield "no probe was answered while the server was busy"
    elif not any(found.is_telling for found in compared.matches):
        yield "the idle server is sure of no token, so nothing could fail; lower the tolerance"
    elif run.topology.dp > 1 and any(p.fields["engine"] is None for p in compared.probes):
        yield f"vLLM {run.version} cannot send a probe to each DP engine"


def _problem(run: RecordedRun, compared: ProbeComparison, first: WrongProbe) -> Problem:
    fields = first.answer.fields
    name = run.loads[fields["pattern"]].pattern
    load = f"load {fields['pattern'] + 1} ({name})" if len(run.loads) > 1 else f"the {name} load"
    engines = sorted({p.answer.fields["engine"] for p in compared.wrong} - {None}, key=str)
    where = f" on DP engine {' and '.join(map(str, engines))}" if engines else ""
    cache = "cached" if fields["is_cached"] else "not cached"
    busy = counted(_in_flight(run, [first.answer]), "request")
    is_wide = compared.spread > compared.tolerance
    spread = f"; two at a time differ by {compared.spread:.2f}" if is_wide else ""
    message = (
        "outputs under load differ from the idle server's; "
        f"in {len(compared.wrong)} of {len(compared.probes)} probes{where}, first in {load} "
        f"for {_which(first)} ({cache}) with up to {busy} in flight: {first.how} "
        f"(the tolerance is {compared.tolerance:.3g}{spread})"
    )
    return Problem(Kind.WRONG_OUTPUT, first.answer.time, message, check=Check.LOAD)


def _in_flight(run: RecordedRun, probes: Sequence[RequestEvent]) -> int:
    """Counts the most requests that were open, on all engines, while one of the probes was."""
    watched = set(map(id, probes))
    changes = [
        (time, change, id(request) in watched)
        for request in run.recording.all(EventKind.REQUEST)
        if request.fields["stage"] in ("probe", "rerun")
        for time, change in ((request.time - request.fields["seconds"], 1), (request.time, -1))
    ]
    most, now_open, open_probes = max(p.fields.get("in_flight", 0) for p in probes), 0, 0
    for _, change, is_watched in sorted(changes):
        now_open += change
        open_probes += change if is_watched else 0
        most = max(most, now_open) if open_probes else most
    return most
