"""The keys of a scenario's `accuracy`. docs/accuracy.md is their manual."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, JsonValue, model_validator
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.events import ScalarEvent

from harness.core.scores import FEWEST_PAIRS, too_few_for
from harness.scenario.sections import Reference
from harness.scenario.values import Duration, Section, Switch, matching

_YAML = (".yaml", ".yml")
_Task = Annotated[
    str, matching(r"\w[\w.+:-]*|[^\0\n]+\.ya?ml", "the name of one lm-eval task, or a .yaml file")
]
_Metric = Annotated[
    str, matching(r"[^\s,]+(,[^,\n]+)?", "a metric such as acc or exact_match,strict-match")
]


class Accuracy(Section):
    """The `accuracy` section: an lm-eval task, and the bounds on its score."""

    task: _Task
    metric: _Metric | None = None
    limit: Annotated[int, Field(strict=True, ge=1, le=1_000_000)] | None = None
    num_fewshot: Annotated[int, Field(strict=True, ge=0, le=1000)] | None = None
    concurrency: Annotated[int, Field(strict=True, ge=1, le=10_000)] = 64
    chat: Switch = False
    gen_kwargs: dict[str, JsonValue] = {}
    min_score: Annotated[float, Field(strict=True, gt=0, le=1)] | None = None
    reference: Reference | None = None
    max_drop: Annotated[float, Field(strict=True, ge=0, lt=1)] | None = None
    timeout: Duration = 3600.0

    @model_validator(mode="after")
    def _has_both_or_neither(self) -> Self:
        if self.reference and self.max_drop is None:
            raise ValueError("a `reference` needs `max_drop`, such as 0.03; add it")
        if self.max_drop is not None and not self.reference:
            raise ValueError("`max_drop` needs a `reference`, such as one_rank; add one")
        return self

    @property
    def is_own_file(self) -> bool:
        return self.task.endswith(_YAML)

    def without_reference(self) -> Self:
        return self.model_copy(update={"reference": None, "max_drop": None})

    def without_bounds(self) -> Self:
        return self.without_reference().model_copy(update={"min_score": None})

    def too_few(self, samples: int) -> str | None:
        """Says why so many samples cannot decide its bounds, whatever the server answers."""
        if self.reference and samples < FEWEST_PAIRS:
            return (
                f"with a sample of {samples}, even a large drop may be chance; "
                f"use {FEWEST_PAIRS} samples at the very least"
            )
        return too_few_for(self.min_score, samples) if self.min_score else None

    def files(self, folder: Path) -> list[Path]:
        """Returns the user's own task file, and then the data, code and tasks that it names."""
        task = Path(os.path.abspath(folder / self.task))
        found = [task] if self.is_own_file and os.path.isfile(task) else []
        for file in found:  # it grows with each file that is included
            named = _files_named_in(file) if file.suffix in _YAML else ()
            found += [one for one in dict.fromkeys(named) if one not in found]
        return found


def _files_named_in(task: Path) -> Iterator[Path]:
    try:
        events = [*YAML(typ="safe", pure=True).parse(task.read_bytes())]
    except YAMLError:
        return  # lm-eval says what is wrong with it
    for event in (one for one in events if isinstance(one, ScalarEvent)):
        name = event.value
        if event.tag == "!function":
            name = name.rpartition(".")[0].replace(".", "/") + ".py"
        elif not Path(name).suffix:  # it may be a group's task
            name += ".yaml"
        if "\0" not in name:
            paths = (task.parent / one for one in sorted(glob.glob(name, root_dir=task.parent)))
            yield from (Path(os.path.abspath(path)) for path in paths if os.path.isfile(path))
