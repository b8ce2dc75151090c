"""Loading a scenario file as its cases, or as errors that name the line and the likely fix."""

import difflib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from harness.core.cache import digest
from harness.core.recording.format import BaseFields
from harness.core.text import did_you_mean, shorten
from harness.scenario.consistency import conflicts
from harness.scenario.document import Document, KeyPath, Mistake, ScenarioError
from harness.scenario.expansion import expand
from harness.scenario.inheritance import read_extended
from harness.scenario.load import Load
from harness.scenario.requests import read_replay
from harness.scenario.schema import SCENARIO_FORMAT, Role, Scenario
from harness.scenario.sections import Container
from harness.scenario.spelling import keys_at, section_at

_EXPECTED = {
    "int_type": "a whole number, without leading zeros or separators",
    "string_type": "text",
    "bool_type": "true or false",
    "dict_type": "`key: value` entries",
    "model_type": "`key: value` entries",
    "list_type": "a list, such as [a, b]",
    "too_short": "at least one entry",
    "byte_size": "a size, such as 16GiB",
    "byte_size_unit": "a size, such as 16GiB",
}

# What `Case.marks` can hold besides the scenario's tags.
MARKS = {
    "vllm": "every vllm-harness case",
    "eager": "a case without CUDA graphs",
    "graph": "a case with CUDA graphs",
    "dp": "a case with data parallelism",
    "tp": "a case with tensor parallelism",
    "pp": "a case with pipeline parallelism",
    "ep": "a case with expert parallelism",
    "dcp": "a case with decode context parallelism",
    "offline": "a case without a server",
    "multi_gpu": "a case with more than one rank",
}
_MOST_MISTAKES = 500  # every case of a matrix repeats them, and each takes time to explain
_LONGEST_LABELS = 200
_NAME_APART = "a name keeps only letters, digits and dots, so make one a variant of another name"


@dataclass(frozen=True)
class Case:
    """One combination of a scenario file's modes, matrix and variants. It is what a run runs."""

    id: str
    file: Path
    scenario: Scenario
    # For `explore`, which draws more patterns than it has time for: none begins after this.
    load_seconds: float | None = None
    # For a search: each follows on the same server, for as long as no check has found a problem.
    further_loads: tuple[list[Load], ...] = ()
    base: BaseFields | None = None  # what was read from the deployment file that it extends

    @property
    def by_role(self) -> list["Case"]:
        """The case of each role's server alone, the decoder's last. Without roles, only itself."""
        firsts = (one for one in self.scenario.replicas if one.number == 0)
        return [replace(self, scenario=one.scenario) for one in firsts]

    @property
    def marks(self) -> list[str]:
        servers = [case.scenario for case in self.by_role]
        applies = {
            "vllm": True,
            "eager": all(one.mode == "eager" for one in servers),
            "graph": any(one.mode not in ("eager", None) for one in servers),
            "dp": any(one.parallel.dp > 1 for one in servers),
            "tp": any(one.parallel.tp > 1 for one in servers),
            "pp": any(one.parallel.pp > 1 for one in servers),
            "ep": any(one.parallel.ep for one in servers),
            "dcp": any(one.topology_with(has_stand_in=False).dcp > 1 for one in servers),
            "offline": self.scenario.entrypoint != "serve",
            "multi_gpu": self.scenario.ranks > 1,
        }
        return [mark for mark in MARKS if applies[mark]] + self.scenario.tags


def load_cases(file: Path) -> list[Case]:
    """Returns a file's cases, or raises ScenarioError with every mistake that can be found."""
    file = file.absolute()
    cases: dict[str, Case] = {}
    mistakes: list[Mistake] = []
    read_once = functools.cache(read_replay)
    for labels, document in expand(read_extended(file)):
        if len(mistakes) >= _MOST_MISTAKES:
            break
        if gaps := document.gaps_of_base():
            mistakes += gaps
            continue
        try:
            scenario = Scenario.model_validate(document.data)
        except ValidationError as error:
            mistakes += islice(explain(error, document), _MOST_MISTAKES)
            continue
        found = conflicts(scenario, file.parent, read_once)
        mistakes += [document.mistake(path, cause) for path, cause in found]
        case_id = f"{file.stem}[{_bounded('-'.join(labels))}]" if labels else file.stem
        if duplicate := cases.get(case_id):
            keys = (key for key in ("matrix", "variants") if (key,) in document.lines)
            fix = "drop the repeat" if duplicate.scenario == scenario else _NAME_APART
            cause = f"two cases are called {case_id}; {fix}"
            mistakes.append(document.mistake((next(keys, "mode"),), cause))
        cases[case_id] = Case(case_id, file, scenario, base=document.base and document.base.fields)
    if mistakes:
        raise ScenarioError(mistakes)
    return list(cases.values())


def _bounded(labels: str) -> str:
    """Shortens a case's labels, since its name goes into variables and command lines."""
    if len(labels) <= _LONGEST_LABELS:
        return labels
    return f"{labels[:_LONGEST_LABELS]}_{digest(labels)}"


def explain(error: ValidationError, document: Document) -> Iterator[Mistake]:
    """Turns each of pydantic's errors into a line, a cause and the likely fix."""
    missing = [str(d["loc"][-1]) for d in error.errors() if d["type"] == "missing"]
    for details in error.errors():
        path = tuple(part for part in details["loc"] if part != "[key]")
        details["input"] = document.masker.value(details["input"])  # before it is cut short
        yield document.mistake(path, _cause(details, path, missing))


def _cause(details: ErrorDetails, path: KeyPath, missing: list[str]) -> str:
    key = ".".join(part for part in path if isinstance(part, str))
    given = "nothing" if details["input"] is None else shorten(repr(details["input"]), 60)
    match details["type"]:
        case "extra_forbidden" if close := difflib.get_close_matches(str(path[-1]), missing):
            return f"unknown key '{key}'; {did_you_mean(close[0], close)}"
        case "extra_forbidden":
            return f"unknown key '{key}'; {_fix_for_unknown_key(path)}"
        case "missing":
            return f"'{key}' is missing; add it"
        case "value_error":
            return f"{key}: {details['ctx']['error']}"
        case "literal_error" if key == "format":
            return f"this vllm-harness reads format {SCENARIO_FORMAT}, not {given}; upgrade it"
        case "literal_error" | "enum":
            choices = re.findall(r"'([^']+)'", details["ctx"]["expected"])
            return f"{key}: {given} is not allowed; {did_you_mean(str(details['input']), choices)}"
        case kind if kind in _EXPECTED:
            return f"{key}: got {given}, but expected {_EXPECTED[kind]}"
    return f"{key}: got {given}, but {details['msg'].replace('Input', 'it', 1)}"


def _fix_for_unknown_key(path: KeyPath) -> str:
    key, section = str(path[-1]), section_at(path[:-1])
    if section is Container and key in ("mounts", "volumes", "env", "args", "shm_size"):
        return f"write '{key.replace('volumes', 'mounts')}' beside 'container', not under it"
    if section is Container and key == "command":
        return "did you mean 'entrypoint'?"
    if section is Container and key in ("cap_add", "cap-add"):
        return "did you mean 'capabilities'?"
    if section is Role and key in Scenario.model_fields:
        return "it is the same for all roles, so write it beside 'roles'"
    if section is not Scenario:
        return did_you_mean(key, keys_at(path[:-1]))
    if key == "exclude":
        return "it belongs under 'matrix'"
    if key == "volumes":
        return "did you mean 'mounts'?"
    if key.startswith((".", "_")) or key in ("anchors", "common", "defaults"):
        return "a key that only holds anchors must start with x-"
    for name in Scenario.model_fields:
        if key in keys_at((name,)):
            return f"it belongs under '{name}'"
    return did_you_mean(key, keys_at(()))
