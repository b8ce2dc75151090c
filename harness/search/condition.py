"""`--when`: a difference other than a failure, as the bug of a search."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from harness.errors import UsageError
from harness.record.format import EVENTS, MANIFEST
from harness.report.metric import OF_A_LOAD, Metric
from harness.text import did_you_mean
from harness.upgrade.choices import FLAGS, KV_CACHE
from harness.upgrade.launch import STARTUP

FAILS, SKIPPED, OUTPUTS = "fails", "skipped", "outputs"
_FIGURES = (STARTUP.name, *OF_A_LOAD)
_FORMS = (
    "write such as 'throughput<800', 'attention=FLASHINFER', 'flags=--rope-scaling', "
    f"'outputs!=RECORDING', {SKIPPED} or {FAILS}"
)


@dataclass(frozen=True)
class Condition:
    name: str
    operator: str = ""
    value: str = ""

    def __str__(self) -> str:
        return self.name + self.operator + self.value

    @property
    def metric(self) -> Metric | None:
        found = re.fullmatch(rf"({'|'.join(OF_A_LOAD)})(?:\.([1-9][0-9]{{0,3}}))?", self.name)
        if found:
            return Metric(found[1], int(found[2] or 1) - 1)
        return STARTUP if self.name == STARTUP.name else None

    def is_met_by(self, number: float) -> bool:
        return number < float(self.value) if self.operator == "<" else number > float(self.value)


def parse_condition(text: str) -> Condition:
    if text in (FAILS, SKIPPED):
        return Condition(text)
    if not (found := re.fullmatch(r"\s*([\w.]+)\s*(<|>|!=|=)\s*(\S.*?)\s*", text)):
        raise UsageError(f"--when: '{text}' is no condition; {_FORMS}")
    condition = Condition(*found.groups())
    name, operator = condition.name, condition.operator
    is_number = bool(condition.metric or name == KV_CACHE)
    if operator in "<>" and not is_number:
        raise UsageError(
            f"--when: '{name}' is no figure; {did_you_mean(name, [*_FIGURES, KV_CACHE])}"
        )
    if is_number and not (operator in "<>" and _is_positive(condition.value)):
        raise UsageError(f"--when: {name} takes < or > and a number of seconds or tokens")
    if (only := {FLAGS: "=", OUTPUTS: "!="}.get(name, operator)) != operator:
        raise UsageError(f"--when: {name} takes only {only}")
    if name != OUTPUTS:
        return condition
    folder = Path(condition.value).absolute()
    if not all((folder / file).is_file() for file in (MANIFEST, EVENTS)):
        raise UsageError(f"--when: {folder} is not the recording of a launch")
    return Condition(name, operator, str(folder))


def _is_positive(text: str) -> bool:
    try:
        return 0 < float(text) < math.inf
    except ValueError:
        return False
