"""What the subcommands share."""

import json
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core.errors import UsageError
from harness.scenario.options import OPTIONS
from harness.scenario.project import Project, find_project
from harness.scenario.settings import Settings, load_settings

if TYPE_CHECKING:
    from harness.run.results import ResultsFolder


def project() -> Project:
    return find_project(Path.cwd())


def settings(options: Namespace) -> Settings:
    return load_settings(
        project(), {o.attribute: getattr(options, o.attribute, None) for o in OPTIONS}
    )


def refuse(mistakes: Mapping[str, object]) -> None:
    """Raises a UsageError with each message whose condition is true."""
    if found := [message for message, applies in mistakes.items() if applies]:
        raise UsageError("\n".join(found))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def run_json(results: "ResultsFolder") -> dict[str, object]:
    """Returns what `run --json` prints: the run's summary with every verdict."""
    summary = results.summary()
    attempts = [
        entry | {"verdict": attempt.verdict.as_json()}
        for entry, attempt in zip(summary["attempts"], results.in_order, strict=True)
    ]
    return {"results": str(results.folder), **summary, "attempts": attempts}
