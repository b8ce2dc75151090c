"""How a replay's circumstances and result differ from the recording's."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from harness.analysis.logs.servers import servers_in
from harness.analysis.reports.attempt import Attempt
from harness.analysis.reports.failures import summary
from harness.core.compat.transfer import SIDE_CHANNEL_PORT
from harness.core.compat.versions import USUAL_SUSPECTS
from harness.core.recording.format import Manifest
from harness.core.text import counted, shorten
from harness.repro.replay import source
from harness.repro.replay.source import Replay
from harness.run.environment import is_forwarded

_PACKAGE, _MOST_NAMED = "package ", 8


@dataclass(frozen=True)
class Difference:
    """One fact, such as a package's version, that differs between a recording and its replay."""

    what: str
    recorded: str | None
    here: str | None


def differences(replay: Replay, attempts: list[Attempt]) -> list[Difference]:
    launched = next((one.manifest for one in attempts if "target" in one.manifest), None)
    if launched is None:
        return []
    old, new = facts_of(replay.manifest), facts_of(launched)
    if replay.is_bundle and source.is_edited(replay.folder):
        old["scenario"], new["scenario"] = "as packed", "edited"
    return [Difference(k, old.get(k), new.get(k)) for k in old | new if old.get(k) != new.get(k)]


def facts_of(manifest: Manifest) -> dict[str, str]:
    """Returns the build, model, hardware, variables and packages of a run, by label."""
    target, model, host = manifest["target"], manifest["model"], manifest.get("host", {})
    names = [gpu["name"] for gpu in manifest.get("gpus", ())]
    facts = {
        "vLLM": target["version"],
        "image": target.get("image_digest"),
        "patches": ", ".join(patch["digest"] for patch in target.get("patches") or ()),
        "model": model.get("name"),
        "model revision": model.get("revision"),
        **{key: manifest.get(key) for key in ("device", "mode", "runtime")},
        "GPUs": ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names)),
        "driver": manifest.get("driver"),
        **{key: host.get(key) for key in ("architecture", "kernel", "cores")},
        **_variables(manifest),
        **{_PACKAGE + name: version for name, version in target.get("packages", {}).items()},
    }
    return {name: str(value) for name, value in facts.items() if value}


def _variables(manifest: Manifest) -> dict[str, str]:
    """Returns those of the head node. One in which the roles differ is named for each."""
    nodes = manifest.get("nodes", ())
    heads = {one.role: one.nodes.start for one in servers_in(manifest) if not one.is_router}
    envs = {role: nodes[n].get("env", {}) for role, n in (heads or {"": 0}).items() if nodes}
    return {
        name if all(e.get(name) == value for e in envs.values()) else f"{name} in {role}": value
        for role, env in envs.items()
        for name, value in env.items()
        if is_forwarded(name) and "<scratch>" not in value and name != SIDE_CHANNEL_PORT
    }


def is_minor(what: str) -> bool:
    """Tells whether a fact is the version of a package that seldom causes failures."""
    return what.startswith(_PACKAGE) and not USUAL_SUSPECTS.fullmatch(what.removeprefix(_PACKAGE))


def times_shown(replay: Replay, attempts: list[Attempt]) -> int:
    """Counts the attempts that had the recorded failure."""
    signature = replay.root_cause and replay.root_cause.signature
    return sum(signature in one.verdict.signatures for one in attempts)


def as_json(replay: Replay, attempts: list[Attempt]) -> dict[str, Any]:
    return {
        "signature": replay.root_cause and replay.root_cause.signature,
        "shown": times_shown(replay, attempts),
        "differences": [*map(asdict, differences(replay, attempts))],
    }


def in_words(replay: Replay, attempts: list[Attempt]) -> Iterator[str]:
    runs, shown = sum(one.verdict.has_run for one in attempts), times_shown(replay, attempts)
    if not replay.root_cause:
        yield f"The recording's outcome was `{replay.verdict.outcome}`."
    elif shown:
        yield f"The recorded failure showed again, in {shown} of {counted(runs, 'run')}."
    elif runs:
        yield f"The recorded failure did not show in {counted(runs, 'run')}. It was:"
        yield f"  {summary(replay.root_cause)}"
    found = differences(replay, attempts)
    if found or runs:
        yield "What differs here:" if found else "Nothing that is recorded differs here."
    for one in (one for one in found if not is_minor(one.what)):
        yield shorten(f"  {one.what}: {one.here or 'none'}, and was {one.recorded or 'none'}", 300)
    if minor := [one.what.removeprefix(_PACKAGE) for one in found if is_minor(one.what)]:
        named = ", ".join(minor[:_MOST_NAMED])
        if len(minor) > _MOST_NAMED:
            named += ", …"
        yield f"  {counted(len(minor), 'other package')}: {named}"
