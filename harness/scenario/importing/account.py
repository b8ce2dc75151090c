"""All that an imported text says about one deployment, before it becomes a scenario."""

from dataclasses import dataclass, field
from typing import Any

from harness.core.errors import UsageError
from harness.core.text import counted
from harness.scenario.importing.commands import Commands
from harness.scenario.importing.formats import fill_in_config
from harness.scenario.importing.inputs import Inputs
from harness.scenario.importing.launch import Gap
from harness.scenario.importing.shape import Deployment, deployments_of
from harness.scenario.importing.unknowns import in_words


@dataclass
class Account:
    """The chosen deployment of a text, and what else the text tells of its run."""

    deployment: Deployment
    others: list[Deployment]
    inputs: Inputs
    load: dict[str, Any] | None = None
    unused_by_load: list[str] = field(default_factory=list)  # the benchmark's other flags
    # The rest is a bug report's.
    is_report: bool = False
    version: str | None = None
    failure: str | None = None
    shown: dict[str, Any] = field(default_factory=dict)  # flags that its log proves
    guessed: dict[str, Any] = field(default_factory=dict)  # the least that its ranks need
    pooling_api: str | None = None  # if it shows a pooling model


def deployments_in(commands: Commands, blocks: list[str]) -> list[Deployment]:
    """`blocks` are a report's code blocks, one of which may be a `--config` file."""
    for launch in commands.launches:
        fill_in_config(launch, commands.inputs, blocks)
    return deployments_of(commands.launches, commands)


def nth_of(deployments: list[Deployment], nth: int, name: str) -> Deployment:
    if not 1 <= nth <= len(deployments):
        raise UsageError(f"--nth {nth}: {name} has {counted(len(deployments), 'command')}")
    return deployments[nth - 1]


def account_of(
    chosen: Deployment, deployments: list[Deployment], commands: Commands, is_asked_for: bool
) -> Account:
    others, launch = [one for one in deployments if one is not chosen], chosen.servers[0]
    if launch.condition and others and not is_asked_for:
        cause = f"{in_words(launch.condition)} decides between this one and others; see --nth"
        launch.gaps.append(Gap("the command", cause, marks=launch.condition))
    load, unused = next(iter(commands.loads), (None, []))
    return Account(chosen, others, commands.inputs, load, unused)
