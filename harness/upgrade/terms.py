"""What a comparison is asked, and how many launches it may spend."""

from dataclasses import dataclass

_FALSE_ALARMS = 0.04  # for all the figures of a run together
_MOST_FOR_AN_UPGRADE, _MOST_FOR_A_PATCH = 6, 30
_LEAST_TO_REPRODUCE = 10


@dataclass(frozen=True)
class Terms:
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
