"""Loading a scenario file as the cases that it describes."""

import functools
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from pydantic import ValidationError

from harness.cache import digest
from harness.scenario.consistency import conflicts
from harness.scenario.document import Mistake, ScenarioError
from harness.scenario.expansion import expand
from harness.scenario.inheritance import read_extended
from harness.scenario.messages import explain
from harness.scenario.replay_file import read_replay
from harness.scenario.schema import Scenario

# What `Case.marks` can hold besides the scenario's tags.
MARKS = {
    "vllm": "every vllm-harness case",
    "eager": "a case without CUDA graphs",
    "graph": "a case with CUDA graphs",
    "dp": "a case with data parallelism",
    "tp": "a case with tensor parallelism",
    "pp": "a case with pipeline parallelism",
    "ep": "a case with expert parallelism",
    "offline": "a case without a server",
    "multi_gpu": "a case with more than one rank",
}
_MOST_MISTAKES = 500  # every case of a matrix repeats them, and each takes time to explain
_LONGEST_LABELS = 200
_NAME_APART = "a name keeps only letters, digits and dots, so make one a variant of another name"


@dataclass(frozen=True)
class Case:
    id: str
    file: Path
    scenario: Scenario
    # For `explore`, which draws more patterns than it has time for: none begins after this.
    load_seconds: float | None = None

    @property
    def marks(self) -> list[str]:
        topology = self.scenario.parallel.topology
        applies = {
            "vllm": True,
            "eager": self.scenario.mode == "eager",
            "graph": self.scenario.mode not in ("eager", None),
            "dp": topology.dp > 1,
            "tp": topology.tp > 1,
            "pp": topology.pp > 1,
            "ep": topology.ep,
            "offline": self.scenario.entrypoint != "serve",
            "multi_gpu": topology.world_size > 1,
        }
        return [mark for mark in MARKS if applies[mark]] + self.scenario.tags


def load_cases(file: Path) -> list[Case]:
    """Raises ScenarioError, with every mistake that can be found, if the file has any."""
    file = file.absolute()
    cases: dict[str, Case] = {}
    mistakes: list[Mistake] = []
    read_once = functools.cache(read_replay)
    for labels, document in expand(read_extended(file)):
        if len(mistakes) >= _MOST_MISTAKES:
            break
        try:
            scenario = Scenario.model_validate(document.data)
        except ValidationError as error:
            mistakes += islice(explain(error, document), _MOST_MISTAKES)
            continue
        found = conflicts(scenario, file.parent, read_once)
        mistakes += [document.mistake(path, cause) for path, cause in found]
        case_id = f"{file.stem}[{_bounded('-'.join(labels))}]" if labels else file.stem
        if twin := cases.get(case_id):
            keys = (key for key in ("matrix", "variants") if (key,) in document.lines)
            fix = "drop the repeat" if twin.scenario == scenario else _NAME_APART
            cause = f"two cases are called {case_id}; {fix}"
            mistakes.append(document.mistake((next(keys, "mode"),), cause))
        cases[case_id] = Case(case_id, file, scenario)
    if mistakes:
        raise ScenarioError(mistakes)
    return list(cases.values())


def _bounded(labels: str) -> str:
    """A case's name goes into variables and command lines, which have limits."""
    if len(labels) <= _LONGEST_LABELS:
        return labels
    return f"{labels[:_LONGEST_LABELS]}_{digest(labels)}"
