"""Signatures, and folding one error on several ranks into one failure."""

import hashlib
import re
from collections.abc import Sequence

from harness.judge.story import Problem, Story
from harness.judge.verdict import Failure, Phase
from harness.kinds import Kind

_ALGORITHM = "1"
# Paths, then any word with a digit in it: pids, addresses, sizes, ranks and random names.
_INCIDENTAL = re.compile(r"(?<![\w/])(?:/[\w.+-]+){2,}|[\w-]*\d[\w-]*")
_ABOUT_THE_RUN = (Kind.MACHINE, Kind.INTERRUPTED)


def signature(problem: Problem) -> str:
    # CUDA reports an illegal access late, so its wording and its stack are a bystander's.
    is_late = problem.kind is Kind.ILLEGAL_MEMORY_ACCESS
    essence = "" if is_late else f"{_INCIDENTAL.sub('#', problem.message)}|{problem.function}"
    digest = hashlib.sha256(f"{problem.kind}|{essence}".encode(errors="replace")).hexdigest()
    return f"{_ALGORITHM}:{digest[:16]}"


def fold(problems: Sequence[Problem], story: Story) -> list[Failure]:
    """One failure for each signature, in the order of their first problems."""
    failures: dict[str, Failure] = {}
    for problem in problems:
        key, process = signature(problem), problem.process
        rank = story.roster.rank(process) if process else None
        if key in failures:
            failures[key].count += 1
        else:
            failures[key] = Failure(
                kind=problem.kind,
                rank=rank,
                phase=None if problem.kind in _ABOUT_THE_RUN else _phase(problem, story),
                line=problem.line,
                message=problem.message,
                signature=key,
                process=story.roster.label(process) if process else None,
                function=problem.function,
                excerpt=problem.excerpt,
            )
        if rank is not None:
            failures[key].ranks = sorted({*failures[key].ranks, rank})
    return list(failures.values())


def _phase(problem: Problem, story: Story) -> Phase:
    return "startup" if problem.kind is Kind.WRONG_TOPOLOGY else story.phase_at(problem.time)
