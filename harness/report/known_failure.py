"""The `known_failure` that acknowledges a case's failed stop, and nothing wider."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from packaging.version import InvalidVersion, Version

from harness.dialect.versions import in_range
from harness.report.attempt import Attempt
from harness.report.failures import row
from harness.scenario.writing import as_yaml

_WORD, _HEX, _NUMBER = r"\w+", "[0-9a-f-]+", r"\d+"
# What differs between two runs with the same failure, each with the pattern that replaces it.
# None keeps a number that says which failure it is.
_PARTS = (
    (r"\b(?:rank ?|engine|driver|launcher|node|code:? -?|Errno |error |signal )\d+", None),
    (r"(?:(?<=/psm_)|(?<=/sem\.mp-)|(?<=/nccl-)|(?<=/torch_))\w+", _WORD),
    (r"(?<=/vllm-harness-)\d+-\w+", r"\d+-\w+"),
    (r"(?<=/tmp)\w{8}\b", _WORD),
    (r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", _HEX),
    (r"(?<=\b0x)[0-9a-f]+", _HEX),
    (r"(?<![A-Za-z0-9])(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{6,}(?![A-Za-z0-9])", _HEX),
    (r"(?<![A-Za-z0-9])\d{8,}(?![A-Za-z0-9])", _HEX),  # an id can happen to have no letter
    (r"(?:(?<![A-Za-z0-9])|(?<=pid)|(?<=api-server))(?!0x)\d+", _NUMBER),
)
_VARYING = re.compile("|".join(f"({found})" for found, _ in _PARTS))
# Whether a leaked file's owner was seen is a matter of timing.
_SIZE_AND_OWNER = re.compile(r"(?<= was left behind) \(\d+ bytes?\).*")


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


def pattern_for(text: str) -> str:
    """A regular expression for the whole text, in this run and the next."""
    text, has_more = _SIZE_AND_OWNER.subn("", text)
    parts, position = [], 0
    for found in _VARYING.finditer(text):
        replacement = _PARTS[(found.lastindex or 1) - 1][1]
        parts += [_escaped(text[position : found.start()]), replacement or _escaped(found[0])]
        position = found.end()
    return f"^{''.join(parts)}{_escaped(text[position:])}{'' if has_more else '$'}"


def _escaped(text: str) -> str:
    """`re.escape` would also escape every space and hyphen."""
    return re.sub(r"[\\.^$*+?()[\]{}|]", r"\\\g<0>", text)


def _versions(version: str) -> str | None:
    """None for a build that does not say which version it is."""
    with suppress(InvalidVersion):
        parsed = Version(version)
        release = parsed.base_version
        # Tomorrow's nightly has another number, but leads to the same release.
        versions = f"=={release}.*,!={release}" if parsed.is_prerelease else f"=={release}"
        return versions if in_range(version, versions) else None
    return None
