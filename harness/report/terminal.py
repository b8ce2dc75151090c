"""A run's verdicts in words."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.dialect.versions import in_range
from harness.judge.verdict import Ending, Failure, LoadFigures, Outcome, Verdict
from harness.record.format import COMBINED_LOG, RANK_LOGS, STACKS
from harness.report.attempt import Attempt
from harness.report.evidence import facts
from harness.report.failures import evidence, row, summary
from harness.report.known_failure import acknowledgement
from harness.report.notes import excusing_rules, notes
from harness.text import counted, printable


def status_word(verdict: Verdict) -> str:
    if verdict.expected:
        return "XFAIL"
    return "XPASS" if verdict.unexpected_pass else verdict.outcome.upper()


def headline(attempt: Attempt) -> str:
    """One line: what failed first, where and when; or why the case did not run."""
    cause = attempt.verdict.root_cause
    part = f"in the {attempt.verdict.part}: " if attempt.verdict.part else ""
    return printable(part + summary(cause) if cause else attempt.verdict.reason or "")


def describe(attempt: Attempt) -> str:
    verdict = attempt.verdict
    title = f"{status_word(verdict)} {attempt.case}"
    if verdict.outcome is Outcome.SKIPPED:
        return printable(f"{title}: {verdict.reason}")
    if verdict.root_cause:
        title += f": {headline(attempt)}"
    details = (f"  {line}" for line in _details(attempt))
    return printable(
        "\n".join([title, *details, *excusing_rules(verdict), *acknowledgement(attempt)])
    )


def tally(attempts: Sequence[Attempt]) -> str:
    words = {"XFAIL": "known to fail", "XPASS": "passed unexpectedly"}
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
    if (outputs := verdict.outputs) and outputs.reference is None:
        yield row("outputs", f"{counted(outputs.tokens, 'token')} checked without a reference")
    elif outputs:
        compared = f"{counted(outputs.tokens, 'token')} compared with {outputs.reference}"
        ties, most = counted(outputs.near_ties, "near-tie"), outputs.largest_difference
        yield row("outputs", f"{compared}, {ties}, log-probabilities up to {most:.3f} apart")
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
        setting = (
            f"{attempt.topology}, {how.get(entrypoint, entrypoint)}, {manifest['device']}, {nodes}"
        )
        built = " with ".join([target["spec"], *target.get("additions", ())])
        yield row("ran", f"vLLM {target['version']} ({built}), {setting}")
    yield from (row("stand-in", note) for note in verdict.stand_ins)
    yield from (row("override", note) for note in manifest.get("overrides", []))
    if not verdict.expected:
        yield from (row("next", step) for step in verdict.next_steps)
    if attempt.folder and target:
        yield from _logs(attempt.folder / (verdict.part or ""), cause)


def _ending(end: Ending) -> str:
    parts = [f"{end.signal} to {end.to if end.to.startswith('rank') else 'the ' + end.to}"]
    if end.completed or end.failed:
        parts.append(f"then {counted(end.completed, 'request')} completed and {end.failed} failed")
    parts.append("not all ended" if end.seconds is None else f"all ended in {end.seconds:.1f} s")
    return "; ".join(parts)


def _figures(load: LoadFigures) -> str:
    parts = [counted(load.requests, "request")] if load.requests else []
    parts += [f"{load.seconds:.1f} s", f"{load.throughput:.0f} tokens/s"]
    for name, seconds in (("TTFT", load.ttft_p99), ("ITL", load.itl_p99)):
        parts += [] if seconds is None else [f"p99 {name} {seconds * 1000:.0f} ms"]
    return f"{load.pattern}: {', '.join(parts)}"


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
