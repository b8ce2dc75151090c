"""What a shrink found, as a scenario file, as text and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.run.environment import masker_for
from harness.scenario.cases import Case
from harness.scenario.writing import Keys, as_yaml, with_absolute_paths, without_masks
from harness.search.other_failures import other_failures
from harness.search.trial import Result, Trial
from harness.text import counted, duration, shorten


class Ending(StrEnum):
    SMALLEST = "smallest"
    OUT_OF_BUDGET = "out-of-budget"
    NOT_REPRODUCED = "not-reproduced"
    ERROR = "error"


@dataclass(frozen=True)
class Need:
    """A step from the smallest case, after which the bug did not show."""

    change: str
    result: Result
    runs: int
    reason: str

    def __str__(self) -> str:
        if self.result is Result.CLEAN and not self.reason:
            return f"passes {self.change} ({counted(self.runs, 'run')})"
        reason = shorten(self.reason, 240)
        return f"{self.change}, it {reason}" if self.runs else f"not tried {self.change}: {reason}"


def need_of(change: str, trials: list[Trial]) -> Need:
    runs = [trial for trial in trials if trial.is_run]
    telling = next((trial for trial in runs if trial.reason), (runs or trials)[-1])
    return Need(change, telling.result, len(runs), telling.reason)


@dataclass(frozen=True)
class Answer:
    ending: Ending
    case: Case
    vllm: str
    keys: Keys
    proof: Trial | None  # in which these keys showed the bug
    trouble: str  # why they did not
    needs: list[Need]
    needless: list[str]
    record: tuple[int, int]
    runs: list[Trial]
    folder: Path

    @property
    def exit_code(self) -> int:
        return {Ending.SMALLEST: 0, Ending.ERROR: 3}.get(self.ending, 1)

    @cached_property
    def scenario(self) -> str | None:
        if not (self.proof and self.proof.bug):
            return None
        masker = masker_for(self.case.scenario)
        keys = without_masks(masker.value(with_absolute_paths(self.keys, self.case.file.parent)))
        heading = [f"Shrunk from {self.case.id}. On {self.vllm}: {self.proof.bug.summary}"]
        return as_yaml(keys, heading)

    def lines(self) -> Iterator[str]:
        yield from self._outcome()
        if others := other_failures(self.runs):
            yield "What else failed in these runs:"
        for other in others:
            yield f"  {shorten(other.summary, 240)}"
            yield f"    in {counted(other.runs, 'run')}, first in {other.recording}"

    def _outcome(self) -> Iterator[str]:
        spent = sum(trial.seconds for trial in self.runs)
        cost = f"{counted(len(self.runs), 'run')} in {duration(spent)}"
        if self.scenario is None:
            what = "could not be run" if self.ending is Ending.ERROR else "has not shown the bug"
            yield f"{self.case.id} {what} ({cost})" + (f": {self.trouble}" if self.trouble else "")
            return
        yield {
            Ending.SMALLEST: f"The smallest case with the bug, after {cost}:",
            Ending.OUT_OF_BUDGET: f"The budget is spent ({cost}); run it again with a larger one. "
            "The smallest case so far:",
            Ending.ERROR: f"The machine kept failing ({cost}). The smallest case so far:",
        }[self.ending]
        yield from ("", self.scenario)
        for title, entries in (("What it needs:", self.needs), ("It also shows:", self.needless)):
            yield from [title, *(f"  {entry}" for entry in entries)] if entries else ()
        hits, misses = self.record
        if misses:
            yield f"It is flaky: cases that have it showed it in {hits} of {hits + misses} runs."

    def as_json(self) -> dict[str, Any]:
        bug = self.proof and self.proof.bug
        return {
            "outcome": self.ending,
            "scenario": self.scenario,
            "error": bug and bug.summary,
            "signature": bug and bug.signature,
            "recording": self.proof and self.proof.recording,
            "needs": [asdict(need) for need in self.needs],
            "needless": self.needless,
            "other_failures": [asdict(other) for other in other_failures(self.runs)],
            "runs": len(self.runs),
            "hits": self.record[0],
            "misses": self.record[1],
        }
