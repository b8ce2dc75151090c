"""The `known_failure` that acknowledges a case's failed stop, and nothing wider."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from packaging.version import InvalidVersion, Version

from harness.dialect.versions import in_range
from harness.report.attempt import Attempt
from harness.report.failures import row
from harness.report.patterns import pattern_for
from harness.scenario.writing import as_yaml


def acknowledgement(attempt: Attempt) -> Iterator[str]:
    """Lines that end a report. The YAML is not indented, so that it can be pasted as it is."""
    if not attempt.verdict.shutdown_failures:
        return
    manifest = attempt.manifest
    scope = {"device": manifest["device"], "versions": _versions(manifest["target"]["version"])}
    reason = f"Seen in the stop of {attempt.case}."
    entries: list[dict[str, Any]] = list(manifest["scenario"]["known_failure"])
    for failure in attempt.verdict.shutdown_failures:
        entry = scope | {"kind": str(failure.kind), "message": pattern_for(failure.text)}
        if (entry := entry | {"reason": reason}) not in entries:
            entries.append(entry)
    how = "replace the scenario's own with" if manifest["scenario"]["known_failure"] else "add"
    yield "  " + row("known", f"only the stop failed. To acknowledge exactly that, {how} this:")
    entries = [{key: value for key, value in entry.items() if value} for entry in entries]
    yield from as_yaml({"known_failure": entries}).splitlines()


def _versions(version: str) -> str | None:
    """None for a build that does not say which version it is."""
    with suppress(InvalidVersion):
        parsed = Version(version)
        release = parsed.base_version
        # Tomorrow's nightly has another number, but leads to the same release.
        versions = f"=={release}.*,!={release}" if parsed.is_prerelease else f"=={release}"
        return versions if in_range(version, versions) else None
    return None
