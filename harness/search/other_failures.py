"""What else failed in a search's runs, beside the bug."""

from collections.abc import Iterable
from dataclasses import dataclass

from harness.search.trial import Trial


@dataclass
class Seen:
    summary: str
    signature: str | None
    recording: str | None  # of the first run with it
    runs: int = 0


def other_failures(trials: Iterable[Trial]) -> list[Seen]:
    seen: list[Seen] = []
    for trial in trials:
        for other in trial.other_failures if trial.is_run else ():
            alike = (
                one
                for one in seen
                if one.summary == other.summary or (one.signature or "") == other.signature
            )
            if (one := next(alike, None)) is None:
                seen.append(one := Seen(other.summary, other.signature, trial.recording))
            one.runs += 1
    return seen
