"""A recording or a bundle in the place of a scenario."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from harness.cli import common
from harness.core.errors import UsageError
from harness.core.text import progress
from harness.repro.replay import source
from harness.repro.replay.pinning import replay_spec, require_whole
from harness.repro.replay.source import Replay, is_replayable, read_replay
from harness.run.manifest import made_by
from harness.scenario.settings import Settings, require_launches
from harness.scenario.writing import as_yaml, keys_of


def open_replay(
    names: Sequence[str], options: Namespace, scratch: Path | None = None
) -> tuple[Replay, Settings] | None:
    """Opens a recording or a bundle, or returns None if the names are scenarios.

    The command line's options win over the recorded ones.
    """
    if not any(map(is_replayable, names)):
        return None
    if len(names) > 1:
        raise UsageError("a recording or a bundle is replayed by itself; name nothing beside it")
    require_launches(own := common.settings(options), "a replay")
    scratch = scratch or own.results / "replay" / "unpacked"
    replay = read_replay(names[0], scratch)
    require_whole(replay)
    given = {name: value for name, value in vars(options).items() if value is not None}
    spec, is_foreign = replay_spec(replay, given, scratch), _is_foreign(replay, own.results)
    spec = spec.without("rules") if is_foreign or own.rules else spec.without_missing_rules()
    settings = common.settings(Namespace(**spec.options, **given))
    if is_foreign:
        of_build = () if options.vllm else source.risks_of_build(settings)
        found = [*of_build, *source.risks_of_options(spec), *source.risks_of_case(replay.case)]
        _require_trust(replay, settings, found, options.trust)
    return replay, settings


def _is_foreign(replay: Replay, results: Path) -> bool:
    """Whether it may be someone else's. Both its place and its author must say otherwise."""
    is_among_own = replay.folder.resolve().is_relative_to(results.resolve())
    return replay.is_bundle or not is_among_own or replay.manifest.get("made_by") != made_by()


def _require_trust(replay: Replay, settings: Settings, found: list[str], is_trusted: bool) -> None:
    """Shows what will run, and asks first if it can run code or read the user's files."""
    text = as_yaml(keys_of(replay.case.scenario))
    progress(f"This may be someone else's. On vLLM {settings.vllm}, it will run:")
    progress("".join(f"\n    {line}" for line in text.splitlines()) + "\n")
    if not found:
        return
    lines = (f"  it {' '.join(hazard.split())}" for hazard in found)
    progress("\n".join(["With these it can run code as you, or read your files:", *lines]))
    if is_trusted:
        return
    if sys.stdin.isatty():
        progress("Run it? [y/N]")
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            return
    raise UsageError("nothing was run; read the above, and add --trust if you trust it")
