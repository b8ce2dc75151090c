"""What each of the harness's patterns finds among a release's texts and functions."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import cycle
from types import ModuleType

from ci.check_versions.release import Release
from ci.check_versions.texts import HOLE
from harness.analysis.logs.keywords import PatternIndex, required_words
from harness.analysis.logs.rules import built_in_rules
from harness.core.compat import choices, markers, steps, waits

Wordings = dict[str, set[str]]

# For a text's values, in turn. A number is also a word, and does for all but a few patterns.
_SAMPLES = (["1"], ["FULL"], ["[a]", "a"], ["ALinearKernel"], ["model", "{}"])
_STACK_MARKERS = ("RUNS_MODEL", "DRIVES_OWN_WORKER", "V0_DRIVER", "STARTING", "SERVING")
OF_STACKS = ("waits.", *(f"markers.{name}" for name in _STACK_MARKERS))


def wordings(release: Release) -> Wordings:
    """Returns the texts that each pattern matches in a release, by the pattern's name."""
    of_lines = dict(_named(markers))
    of_stacks = {name: of_lines.pop(name) for name in [*of_lines] if name in OF_STACKS}
    # That one takes nearly every function.
    of_waits = {name: one for name, one in _named(waits) if one != waits.AT_WORK.pattern}
    for step in (step for step in steps.STEPS if step.is_vllms_own):
        name = f"the step {step.sign.name} '{step.label}'"
        of_lines[name] = "|".join(filter(None, [of_lines.get(name), step.pattern]))
    of_lines |= {f"the choice {name}": one.pattern for name, one in choices.BACK_ENDS.items()}
    for rule in built_in_rules().rules:
        if not rule.stack and required_words(rule.pattern):
            of_lines[f"the rule {rule.name}"] = rule.pattern
    return (
        _found(of_lines, release.texts)
        | _found(of_stacks, (f"{path}:{name}" for path, name in release.functions))
        | _found(of_waits, (f"{name} ({path})" for path, name in release.functions))
    )


def filled(text: str, values: Sequence[str] = _SAMPLES[0]) -> str:
    """Fills a text's holes with the values, in turn."""
    first, *rest = text.split(HOLE)
    return first + "".join(value + part for value, part in zip(cycle(values), rest))


def _named(module: ModuleType) -> Iterator[tuple[str, str]]:
    for name, value in vars(module).items():
        label = f"{module.__name__.rpartition('.')[2]}.{name}"
        if isinstance(value, re.Pattern):
            yield label, value.pattern
        elif isinstance(value, tuple):
            yield from ((f"{label}[{place}]", one.pattern) for place, one in enumerate(value))


def _found(patterns: Mapping[str, str], texts: Iterable[str]) -> Wordings:
    names, index = list(patterns), PatternIndex(list(patterns.values()))
    found: Wordings = {name: set() for name in names}
    for text in texts:
        lines = dict.fromkeys(filled(text, sample) for sample in reversed(_SAMPLES))
        matches = {place: match[0] for line in lines for place, match in index.matches(line)}
        for place, words in matches.items():
            found[names[place]].add(words)
    return found
