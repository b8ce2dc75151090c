"""A verdict in words."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.judge.verdict import Failure, Outcome, Verdict
from harness.record.format import COMBINED_LOG, RANK_LOGS
from harness.report.attempt import Attempt
from harness.text import counted, printable, shorten

_WIDTH = 200
_OTHERS_SHOWN = 5
_SITE_PACKAGES = re.compile(r'(?<=File ")[^"]*/(?:site|dist)-packages/')


def status_word(verdict: Verdict) -> str:
    if verdict.expected:
        return "XFAIL"
    return "XPASS" if verdict.unexpected_pass else verdict.outcome.upper()


def headline(attempt: Attempt) -> str:
    """One line: what failed first, where and when; or why the case did not run."""
    cause = attempt.verdict.root_cause
    return printable(_failure(cause, attempt) if cause else attempt.verdict.reason or "")


def describe(attempt: Attempt) -> str:
    verdict = attempt.verdict
    title = f"{status_word(verdict)} {attempt.case}"
    if verdict.outcome is Outcome.SKIPPED:
        return printable(f"{title}: {verdict.reason}")
    if summary := headline(attempt) if verdict.root_cause else "":
        title += f": {summary}"
    return printable("\n".join([title, *(f"  {line}" for line in _details(attempt))]))


def tally(attempts: Sequence[Attempt]) -> str:
    words = {"XFAIL": "known to fail", "XPASS": "passed unexpectedly"}
    counts = Counter(status_word(attempt.verdict) for attempt in attempts)
    return ", ".join(f"{count} {words.get(word, word.lower())}" for word, count in counts.items())


def _details(attempt: Attempt) -> Iterator[str]:
    verdict, manifest = attempt.verdict, attempt.manifest
    if cause := verdict.root_cause:
        for number, text in cause.excerpt:
            yield f"{number:>6} | {shorten(_SITE_PACKAGES.sub('…/', text), _WIDTH)}"
    for failure in verdict.other_failures[:_OTHERS_SHOWN]:
        yield _row("also", _failure(failure, attempt))
    if (more := len(verdict.other_failures) - _OTHERS_SHOWN) > 0:
        yield _row("also", f"{more} more in verdict.json")
    if verdict.consequences:
        kinds = Counter(failure.kind for failure in verdict.consequences)
        yield _row("knock-on", ", ".join(f"{count} {kind}" for kind, count in kinds.items()))
    if verdict.expected:
        yield _row("known", verdict.reason or "")
    if verdict.unexpected_pass:
        yield _row("known", f"it was expected to fail; is known_failure stale? ({verdict.reason})")
    for finding in verdict.known_findings:
        yield _row("finding", f"{finding.name}: {finding.reason}")
    if target := manifest.get("target"):
        yield _row("checks", ", ".join(f"{c} {status}" for c, status in verdict.checks.items()))
        nodes = counted(len(manifest["nodes"]), f"{manifest['runtime']} node")
        setting = f"{attempt.topology}, {manifest['mode']}, {manifest['device']}, {nodes}"
        yield _row("ran", f"vLLM {target['version']} ({target['spec']}), {setting}")
    yield from (_row("stand-in", note) for note in verdict.stand_ins)
    yield from (_row("override", note) for note in manifest.get("overrides", []))
    if attempt.folder and target:
        yield from _logs(attempt.folder, cause)


def _logs(folder: Path, cause: Failure | None) -> Iterator[str]:
    shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    if cause is None:
        yield _row("logs", str(shown))
        return
    own = Path(RANK_LOGS, f"{cause.process}.log")
    if (folder / own).exists():
        yield _row("logs", str(shown / own))
    yield _row("logs", str(shown / COMBINED_LOG))


def _failure(failure: Failure, attempt: Attempt) -> str:
    text = str(failure.kind)
    if failure.rank is not None:
        position = attempt.topology.position(failure.rank)
        text += f" on rank {failure.rank}" + (f" ({position})" if position else "")
        if others := [str(rank) for rank in failure.ranks if rank != failure.rank]:
            text += f", then on rank{'s' * (len(others) > 1)} {', '.join(others)},"
    elif failure.process and failure.line:
        text += f" in {failure.process}"
    if failure.phase:
        text += " while serving" if failure.phase == "serving" else f" during {failure.phase}"
    message = shorten(" ".join(failure.message.split()), 600)
    return f"{text}: {message}" + (f" (in {failure.function})" if failure.function else "")


def _row(label: str, text: str) -> str:
    return f"{label + ':':<10}{text}"
