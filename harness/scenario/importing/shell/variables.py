"""A shell's variables, and what is left of them after a branch that may or may not be taken."""

import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import takewhile

from harness.scenario.importing.inputs import Inputs
from harness.scenario.importing.unknowns import UNKNOWN, depending_on, unknown, variable_of

ARGUMENTS = "@"
Values = dict[str, list[str]]  # several words for an array
_LONGEST_VALUE = 100_000
_FLAG = re.compile(r"(?<![\w-])--?[A-Za-z][\w.-]*")


class Variables:
    """The variables that a script has set. Any other may come from its caller, so it is unknown."""

    def __init__(self, inputs: Inputs, given: Mapping[str, str], is_closed: bool) -> None:
        """`is_closed` says that `given` is all that the caller sets, as in a container."""
        self.inputs, self.is_closed = inputs, is_closed
        self.values: Values = {name: [value] for name, value in given.items()}
        self.exported: dict[str, None] = {}
        self.used: set[str] = set()

    def get(self, name: str) -> list[str] | None:
        """Returns None for a variable that is not set."""
        self.used.add(name)
        if name.isdigit() and name != "0" and (arguments := self.get(ARGUMENTS)) is not None:
            return self._argument(arguments, int(name[:9]))
        words = self.values.get(name)
        is_open = words is None or any(UNKNOWN in word for word in words)
        if is_open and (given := self.inputs.value(name)) is not None:
            return shlex.split(given) if name == ARGUMENTS else [given]
        return words

    @staticmethod
    def _argument(arguments: list[str], number: int) -> list[str]:
        rest = next((one for one in arguments[:number] if variable_of(one) == ARGUMENTS), None)
        return [rest] if rest else arguments[number - 1 : number]

    def text(self, name: str) -> str:
        words = self.get(name)
        return unknown(name) if words is None else "".join(words[:1])

    def set(self, name: str, words: list[str]) -> None:
        is_bounded = sum(map(len, words)) + len(words) < _LONGEST_VALUE
        self.values[name] = words if is_bounded else [unknown(name)]
        self.inputs.note_secrets({name: self.values[name]})

    @property
    def environment(self) -> dict[str, str]:
        used = set(self.used)
        found = {name: self.text(name) for name in self.exported if self.values.get(name)}
        self.used = used
        return found

    def join(self, outcomes: Sequence[Values], cause: str) -> None:
        """Keeps what all outcomes of a branch agree on, and marks the rest."""
        self.values = {}
        for name in dict.fromkeys(name for outcome in outcomes for name in outcome):
            each = [outcome.get(name) for outcome in outcomes]
            known = [words for words in each if words is not None]
            if name == variable_of(cause) and len(known) == 1:  # as in `[ -z "$A" ] && A=1`
                self.inputs.defaulted[name] = None
                given = self.inputs.value(name)
                self.values[name] = known[0] if given is None else [given]
            elif all(words == known[0] for words in each):
                self.values[name] = known[0]
            elif all(len(words) == 1 for words in known):
                parts = [words[0].split(" ") if words else [] for words in each]
                self.values[name] = [" ".join(_common_start(parts, cause))]
            else:
                self.values[name] = _common_start([words or [] for words in each], cause)


def _common_start(lists: list[list[str]], cause: str) -> list[str]:
    columns = takewhile(lambda column: len({*column}) == 1, zip(*lists, strict=False))
    start = [column[0] for column in columns]
    rest = " ".join(word for words in lists for word in words[len(start) :])
    return [*start, depending_on(cause, _FLAG.findall(rest))]
