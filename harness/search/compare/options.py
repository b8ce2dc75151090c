"""What a comparison is asked: its two vLLMs, and how many launches it may spend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.core.errors import UsageError
from harness.core.target_spec import parse_spec
from harness.run.placement import choose_device
from harness.scenario.settings import Settings
from harness.search.runner import trial_settings
from harness.targets.pull_request import base_of

_FALSE_ALARMS = 0.04  # for all the figures of a run together
_MOST_FOR_AN_UPGRADE, _MOST_FOR_A_PATCH = 6, 30
_LEAST_TO_REPRODUCE = 10


#: What a comparison is asked, and how many launches it may spend.


@dataclass(frozen=True)
class ComparisonOptions:
    is_patch: bool = False  # the sides differ only by a patch, which is to mend something
    margin: float = 0.1
    confidence: float = 0.95
    least: int = 1  # like all counts here, launches of each side for one case
    limit: int | None = None
    cases: int = 1
    must_conclude: bool = False  # what stays open is red, and so worth every launch

    @property
    def most(self) -> int:
        return self._or(_MOST_FOR_A_PATCH if self.is_patch else _MOST_FOR_AN_UPGRADE)

    @property
    def most_for_figures(self) -> int:
        return self._or(_MOST_FOR_AN_UPGRADE)

    @property
    def most_to_reproduce(self) -> int:
        """A base that fails more rarely could not be proven mended within the limit."""
        return max(min(self.most, _LEAST_TO_REPRODUCE), self.most // 3, self.least)

    def risk(self, figures: int) -> float:
        """Of a false alarm, for one of a case's figures each time that it is looked at."""
        looks = max(1, self.most_for_figures - max(2, self.least) + 1)
        return _FALSE_ALARMS / (self.cases * figures * looks)

    def _or(self, default: int) -> int:
        return self.limit or max(default, self.least)


#: From the options to the two vLLMs.


class Sides(NamedTuple):
    old: Settings
    new: Settings
    is_patch: bool  # NEW is OLD with a patch


def sides_of(named: Sequence[str], settings: Settings) -> Sides:
    """With fewer than two named, OLD is the base of the patched target in the settings."""
    new = trial_settings(settings, known_good=None)
    base = base_of(new.vllm, choose_device(new), new) if new.vllm else None
    if len(named) == 2:
        old: str | None = named[0]
        bases = [base, new.vllm if new.patch else None]
        is_patch = parse_spec(named[0]) in [parse_spec(name) for name in bases if name]
    elif base or new.patch:
        old, is_patch = base or new.vllm, True
    else:
        raise UsageError("--against-base needs --patch, or a pull request as in --vllm pr:123")
    return Sides(new.model_copy(update={"vllm": old, "patch": None}), new, is_patch)
