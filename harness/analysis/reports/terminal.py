"""A run's verdicts and their evidence in words."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from harness.analysis.reports.attempt import Attempt, layout_of
from harness.analysis.reports.failures import (
    evidence,
    excusing_rules,
    notes,
    pattern_for,
    ranks,
    row,
    summary,
)
from harness.analysis.reports.scores import in_words
from harness.core.compat.versions import in_range
from harness.core.recording.format import COMBINED_LOG, RANK_LOGS, STACKS
from harness.core.text import counted, megabytes, printable, shorten
from harness.core.verdict import (
    Ending,
    Failure,
    GpuUse,
    Hang,
    Kernel,
    LoadFigures,
    MemoryFigures,
    Outcome,
    OutputFigures,
    StackGroup,
    StepFigures,
    TransferFigures,
    UnderLoadFigures,
    Verdict,
)
from harness.scenario.writing import as_yaml

_GROUPS_SHOWN = 6
_ODD_FRAMES_SHOWN = 4
_GIB = 1 << 30


def status_word(verdict: Verdict) -> str:
    if verdict.expected:
        return "XFAIL"
    return "XPASS" if verdict.unexpected_pass else verdict.outcome.upper()


def headline(attempt: Attempt) -> str:
    """Says in one line what failed first, where and when, or why the case did not run."""
    cause = attempt.verdict.root_cause
    part = f"in the {attempt.verdict.part}: " if attempt.verdict.part else ""
    return printable(part + summary(cause) if cause else attempt.verdict.reason or "")


def not_run_in_words(verdict: Verdict) -> str:
    return f"not run: {', '.join(verdict.not_run)}"


def describe(attempt: Attempt) -> str:
    """Returns the full report on one attempt."""
    verdict = attempt.verdict
    title = f"{status_word(verdict)} {attempt.case}"
    if verdict.outcome is Outcome.SKIPPED:
        return printable(f"{title}: {verdict.reason}")
    if verdict.root_cause:
        title += f": {headline(attempt)}"
    elif verdict.not_run:
        title += f" in part; {not_run_in_words(verdict)}"
    details = (f"  {line}" for line in _details(attempt))
    return printable(
        "\n".join([title, *details, *excusing_rules(verdict), *acknowledgement(attempt)])
    )


def tally(attempts: Sequence[Attempt]) -> str:
    """Counts the attempts by outcome, in one line."""
    words = {"XFAIL": "known to fail", "XPASS": "passed unexpectedly"}
    is_partial = any(attempt.verdict.not_run for attempt in attempts)
    words |= {"PASSED": "passed in part"} if is_partial else {}
    counts = Counter(status_word(attempt.verdict) for attempt in attempts)
    return ", ".join(f"{count} {words.get(word, word.lower())}" for word, count in counts.items())


def _details(attempt: Attempt) -> Iterator[str]:
    verdict, manifest = attempt.verdict, attempt.manifest
    cause = verdict.root_cause
    yield from evidence(verdict)
    yield from (row(label, text) for label, text in facts(verdict))
    if verdict.expected:
        yield row("known", verdict.reason or "")
    if verdict.unexpected_pass:
        yield row("known", f"it was expected to fail; is known_failure stale? ({verdict.reason})")
    for finding in verdict.known_findings:
        yield row("finding", f"{finding.name}: {finding.reason}")
    yield from notes(verdict)
    yield from (row("load", _figures(figures)) for figures in verdict.load)
    yield from (row("step", _step(figures)) for figures in verdict.steps)
    if verdict.memory:
        yield row("memory", _memory(verdict.memory))
    if (outputs := verdict.outputs) and outputs.inputs:
        yield row("outputs", _pooled(outputs))
    elif outputs and outputs.reference is None:
        yield row("outputs", f"{counted(outputs.tokens, 'token')} checked without a reference")
    elif outputs:
        compared = f"{counted(outputs.tokens, 'token')} compared with {outputs.reference}"
        ties, most = counted(outputs.near_ties, "near-tie"), outputs.largest_difference
        yield row("outputs", f"{compared}, {ties}, log-probabilities up to {most:.3f} apart")
    if verdict.under_load:
        yield row("probes", _probes(verdict.under_load))
    yield from (row("score", in_words(score)) for score in verdict.scores)
    yield from (row("transfer", _transfer(figures)) for figures in verdict.transfers)
    if verdict.ending:
        yield row("ending", _ending(verdict.ending))
    if target := manifest.get("target"):
        affected = manifest["scenario"].get("affected") or {}
        if affected.get("versions") and in_range(target["version"], affected["versions"]):
            yield row("report", f"this version was reported as affected: {affected['link']}")
        yield row("checks", ", ".join(f"{c} {status}" for c, status in verdict.checks.items()))
        nodes = counted(len(manifest["nodes"]), f"{manifest['runtime']} node")
        entrypoint = manifest["scenario"]["entrypoint"]
        how = {"serve": manifest["mode"], "offline": f"offline, {manifest['mode']}"}
        mode = how.get(entrypoint, entrypoint)
        setting = f"{layout_of(manifest)}, {mode}, {manifest['device']}, {nodes}"
        built = " with ".join([target["spec"], *target.get("additions", ())])
        if "url" in manifest:
            setting = f"already running, with {manifest['model']['name']}"
        yield row("ran", f"vLLM {target['version']} ({built}), {setting}")
    if base := manifest.get("base"):
        names = ", ".join(note.partition(": ")[0] for note in base["left_out"])
        yield row("base", ", without ".join(filter(None, (next(iter(base["files"])), names))))
    yield from (row("not run", f"{name}: {why}") for name, why in verdict.not_run.items())
    yield from (row("stand-in", note) for note in verdict.stand_ins)
    yield from (row("override", note) for note in manifest.get("overrides", []))
    if not verdict.expected:
        yield from (row("next", step) for step in verdict.next_steps)
    if attempt.folder and target:
        yield from _logs(attempt.folder / (verdict.part or ""), cause)


def _step(figures: StepFigures) -> str:
    text = f"{figures.step} took {figures.seconds:.2f} s {figures.when} load {figures.pattern + 1}"
    if figures.open_requests:
        text += f", with {counted(figures.open_requests, 'request')} open"
    if figures.aborted:
        text += f", of which it ended {figures.aborted}"
    if figures.freed is not None:
        text += f", and freed at least {megabytes(figures.freed)} on each GPU"
    return text


def _probes(figures: UnderLoadFigures) -> str:
    busy = f"up to {counted(figures.most_in_flight, 'request')} in flight"
    if figures.preemptions is not None:
        busy += f" and {counted(figures.preemptions, 'preemption')}"
    return (
        f"{figures.probes} ({figures.cached} cached) with {busy}: "
        f"{counted(figures.tokens, 'token')} compared with the idle server's, log-probabilities "
        f"up to {figures.largest_difference:.3f} apart (the tolerance is {figures.tolerance:.3g})"
    )


def _pooled(outputs: OutputFigures) -> str:
    text = f"{counted(outputs.inputs, 'input')}, up to {outputs.between_batches:.2g} apart"
    other = f" and {outputs.largest_difference:.2g} from {outputs.reference}"
    return f"{text} between batches{other if outputs.reference else ''}"


def _ending(end: Ending) -> str:
    parts = [f"{end.signal} to {'the ' + end.to if end.to in ('server', 'group') else end.to}"]
    if end.completed or end.failed:
        parts.append(f"then {counted(end.completed, 'request')} completed and {end.failed} failed")
    parts.append("not all ended" if end.seconds is None else f"all ended in {end.seconds:.1f} s")
    if end.recovery_seconds is not None:
        parts.append(f"its restart served {end.recovery_seconds:.1f} s after the fault")
    return "; ".join(parts)


def _transfer(figures: TransferFigures) -> str:
    return (
        f"{figures.server} got {counted(figures.transferred, 'prompt token')} by transfer, "
        f"had {figures.cached} cached and computed {figures.computed}"
    )


def _figures(load: LoadFigures) -> str:
    parts = [counted(load.requests, "request")] if load.requests else []
    parts += [f"{load.seconds:.1f} s", f"{load.throughput:.0f} tokens/s"]
    for name, seconds in (("TTFT", load.ttft_p99), ("ITL", load.itl_p99), ("E2E", load.e2e_p99)):
        parts += [] if seconds is None else [f"p99 {name} {seconds * 1000:.0f} ms"]
    return f"{load.pattern}: {', '.join(parts)}"


def _memory(figures: list[MemoryFigures]) -> str:
    most = max(figures, key=lambda one: one.growth)
    growth = f"{most.name} grew most, by {megabytes(most.growth)}" if most.growth else "no growth"
    return f"{growth} after the warm-up"


def _logs(folder: Path, cause: Failure | None) -> Iterator[str]:
    shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    if cause is None:
        yield row("logs", str(shown))
        return
    own = Path(RANK_LOGS, f"{cause.process}.log")
    if (folder / own).exists():
        yield row("logs", str(shown / own))
    yield row("logs", str(shown / COMBINED_LOG))
    if (folder / STACKS).exists():
        yield row("stacks", str(shown / STACKS))


def facts(verdict: Verdict) -> Iterator[tuple[str, str]]:
    """Yields labelled lines on the kernel, stacks, preflight and GPUs, for terminal and page."""
    if kernel := verdict.kernel:
        yield "kernel", kernel_in_words(kernel)
        yield from [("dump", kernel.dump)] if kernel.dump else []
    if verdict.hang:
        yield from _of_a_hang(verdict.hang, verdict.gpus)
    if verdict.preflight and not verdict.preflight.fix:
        yield "preflight", verdict.preflight.summary
    for gpu in verdict.gpus:
        if gpu.events or verdict.is_unexpected_failure:
            yield "gpu", _gpu(gpu)
    yield from (("evidence", note) for note in verdict.evidence_notes)


def kernel_in_words(kernel: Kernel) -> str:
    what = shorten(kernel.name, 300) if kernel.name else f"launched in {kernel.launched_in or '?'}"
    words = [what + (f" ({kernel.source})" if kernel.source else ""), kernel.exception]
    words += [None if kernel.rank is None else f"rank {kernel.rank}"]
    words += [None if kernel.device is None else f"its device {kernel.device}"]
    how = "a rerun's core dump" if kernel.part and kernel.name else f"a {kernel.found_by}"
    return f"{', '.join(filter(None, words))}; by {how}"


def group_in_words(group: StackGroup) -> str:
    who = ranks(group.ranks) if group.ranks else ", ".join(group.processes)
    where = f" in {group.place}" if group.place else ""
    return f"{who}: {group.doing}{where}; {group.state}"


def _of_a_hang(hang: Hang, gpus: list[GpuUse]) -> Iterator[tuple[str, str]]:
    groups = [group for group in hang.groups if group.ranks] or hang.groups
    for group in groups[:_GROUPS_SHOWN]:
        is_odd = bool(group.ranks) and group.ranks == hang.odd_ranks
        yield "odd one" if is_odd else "stack", group_in_words(group)
        if is_odd and group.place in group.frames:
            callers = group.frames[group.frames.index(group.place) + 1 :]
            python = [frame for frame in callers if ".py:" in frame]
            yield from (("", f"  from {frame}") for frame in python[:_ODD_FRAMES_SHOWN])
    yield from (("torch", text) for text in hang.collectives)
    busy = hang.gpu_utilisation
    if known := [f"GPU {gpu.index} {busy[gpu.uuid]}%" for gpu in gpus if gpu.uuid in busy]:
        yield "busy", ", ".join(known)


def _gpu(gpu: GpuUse) -> str:
    moments = (("before", gpu.before), ("at most", gpu.peak), ("after", gpu.after))
    memory = [f"{used / _GIB:.1f} {when}" for when, used in moments if used is not None]
    who = f"{gpu.index} ({ranks(gpu.ranks)})" if gpu.ranks else str(gpu.index)
    return "; ".join([f"{who}: GiB in use {', '.join(memory)}", *gpu.events])


def acknowledgement(attempt: Attempt) -> Iterator[str]:
    """Yields the `known_failure` that covers a case's failed shutdown, and nothing wider.

    The YAML is not indented, so that it can be pasted as it is.
    """
    if not attempt.verdict.shutdown_failures:
        return
    manifest = attempt.manifest
    scope = {"device": manifest["device"], "versions": _versions(manifest["target"]["version"])}
    reason = f"Seen in the stop of {attempt.case}."
    entries: list[dict[str, Any]] = list(manifest["scenario"]["known_failure"])
    for failure in attempt.verdict.shutdown_failures:
        entry = scope | {"kind": str(failure.kind), "message": pattern_for(failure.text)}
        if (entry := entry | {"reason": reason}) not in entries:
            entries.append(entry)
    how = "replace the scenario's own with" if manifest["scenario"]["known_failure"] else "add"
    yield "  " + row("known", f"only the stop failed. To acknowledge exactly that, {how} this:")
    entries = [{key: value for key, value in entry.items() if value} for entry in entries]
    yield from as_yaml({"known_failure": entries}).splitlines()


def _versions(version: str) -> str | None:
    """Returns the range of just this version, or None for a build that does not state one."""
    with suppress(InvalidVersion):
        parsed = Version(version)
        release = parsed.base_version
        # Tomorrow's nightly has another number, but leads to the same release.
        versions = f"=={release}.*,!={release}" if parsed.is_prerelease else f"=={release}"
        return versions if in_range(version, versions) else None
    return None
