"""Failed requests that a `known_failure` expects. The run goes on, so that they hide nothing."""

import json
import re
from functools import lru_cache
from pathlib import Path

from harness.kinds import Kind
from harness.record.format import MANIFEST, Manifest
from harness.scenario.schema import Scenario


def is_known_failure(message: str | None, scenario: Scenario, recording: Path) -> bool:
    """The message is the one that the judge will give this failure."""
    return message is not None and any(
        known.kind is Kind.REQUEST_FAILED
        and re.search(known.message, message)
        and known.applies_to(*_device_and_version(recording))
        for known in scenario.known_failure
    )


@lru_cache(maxsize=1)
def _device_and_version(recording: Path) -> tuple[str, str]:
    manifest: Manifest = json.loads((recording / MANIFEST).read_bytes())
    return manifest["device"], manifest["target"]["version"]
