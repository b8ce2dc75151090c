"""Failed requests that a `known_failure` expects. The run goes on, so that they hide nothing."""

import json
import re
from functools import lru_cache
from pathlib import Path

from harness.dialect.versions import in_range
from harness.kinds import Kind
from harness.record.format import MANIFEST
from harness.scenario.schema import Scenario


def is_known_failure(message: str | None, scenario: Scenario, recording: Path) -> bool:
    """The message is the one that the judge will give this failure."""
    for known in scenario.known_failure:
        if message and known.kind is Kind.REQUEST_FAILED and re.search(known.message, message):
            device, version = _device_and_version(recording)
            is_version = known.versions is None or in_range(version, known.versions)
            if is_version and known.device in (None, device):
                return True
    return False


@lru_cache(maxsize=1)
def _device_and_version(recording: Path) -> tuple[str, str]:
    manifest = json.loads((recording / MANIFEST).read_bytes())
    return manifest["device"], manifest["target"]["version"]
