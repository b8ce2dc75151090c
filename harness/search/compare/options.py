"""What a comparison is asked: its two vLLMs, and how many launches it may spend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.core.errors import UsageError
from harness.run.placement import choose_device
from harness.scenario.settings import Settings
from harness.search.runner import trial_settings
from harness.targets.pull_request import base_of
from harness.targets.resolve import spec_for

_FALSE_ALARMS = 0.04  # for all the figures of a run together
_MOST_FOR_AN_UPGRADE, _MOST_FOR_A_PATCH = 6, 30
_LEAST_TO_REPRODUCE = 10


@dataclass(frozen=True)
class ComparisonOptions:
    """The thresholds of a comparison, and how many launches it may spend."""

    is_patch: bool = False  # the sides differ only by a patch, which is to fix something
    margin: float = 0.1
    confidence: float = 0.95
    min_launches: int = 1  # like all counts here, launches of each side for one case
    limit: int | None = None
    cases: int = 1
    must_conclude: bool = False  # what stays open is red, and so worth every launch

    @property
    def max_launches(self) -> int:
        return self._or(_MOST_FOR_A_PATCH if self.is_patch else _MOST_FOR_AN_UPGRADE)

    @property
    def max_launches_for_figures(self) -> int:
        return self._or(_MOST_FOR_AN_UPGRADE)

    @property
    def max_launches_to_reproduce(self) -> int:
        """The launches in which the base has to fail, if a fix is to be proven within the limit."""
        return max(
            min(self.max_launches, _LEAST_TO_REPRODUCE), self.max_launches // 3, self.min_launches
        )

    def risk(self, figures: int) -> float:
        """Returns the allowed chance of a false alarm, for one look at one of a case's figures."""
        looks = max(1, self.max_launches_for_figures - max(2, self.min_launches) + 1)
        return _FALSE_ALARMS / (self.cases * figures * looks)

    def _or(self, default: int) -> int:
        return self.limit or max(default, self.min_launches)


class Sides(NamedTuple):
    """The settings of OLD and of NEW."""

    old: Settings
    new: Settings
    is_patch: bool  # NEW is OLD with a patch


def sides_of(named: Sequence[str], settings: Settings) -> Sides:
    """Returns both sides. With fewer than two named, OLD is the base of the patched target."""
    new = trial_settings(settings, known_good=None)
    base = base_of(new.vllm, choose_device(new), new) if new.vllm else None
    if len(named) == 2:
        old: str | None = named[0]
        bases = [base, new.vllm if new.patch else None]
        is_patch = spec_for(named[0], new) in [spec_for(name, new) for name in bases if name]
    elif base or new.patch:
        old, is_patch = base or new.vllm, True
    else:
        raise UsageError("--against-base needs --patch, or a pull request as in --vllm pr:123")
    # What the base refuses may be just what the patch is to fix.
    changes = {"vllm": old, "patch": None, "launch_anyway": new.launch_anyway or is_patch}
    return Sides(new.model_copy(update=changes), new, is_patch)
