"""Mistakes among the keys that describe production."""

import os
from collections.abc import Iterator
from pathlib import Path

from harness.dialect.companions import companions_in
from harness.errors import UsageError
from harness.scenario.container import sources_by_place
from harness.scenario.document import KeyPath
from harness.scenario.pictures import picture_url
from harness.scenario.schema import Scenario
from harness.scenario.variables import misspelling_in, names_in
from harness.text import did_you_mean
from harness.text_file import require_file

_Conflict = tuple[KeyPath, str]


def production_conflicts(scenario: Scenario, folder: Path) -> Iterator[_Conflict]:
    yield from _variables(scenario)
    yield from _mounts(scenario, folder)
    yield from _container(scenario)
    try:
        companions = companions_in(scenario.flags)
    except UsageError as error:
        yield ("args", "lora-modules"), f"args.{error}"
        return
    for companion in companions:
        if names := names_in([companion.source, companion.name]):
            yield ("args",), f"args: ${{{names[0]}}} is for secrets; write the {companion.role} out"
    yield from _mixes(scenario, folder, [one.name for one in companions if one.name])


def _variables(scenario: Scenario) -> Iterator[_Conflict]:
    for section in ("args", "env"):
        for name, value in getattr(scenario, section).items():
            if cause := misspelling_in(value):
                yield (section, name), f"{section}.{name}: {cause}"
    commands = [(("load", n, "command"), load.command) for n, load in enumerate(scenario.load)]
    for path, words in (*commands, (("script",), scenario.script)):
        for name in names_in(words):
            fix = "write its value, or let the program read the variable"
            yield path, f"{path[-1]}: ${{{name}}} is filled in only in `args` and `env`; {fix}"
    for flag in ("api-key", "served-model-name"):
        value = scenario.flags.get(flag, "unset")
        values = value if isinstance(value, list) and value else [value]
        if not all(type(v) in (str, int) and v != "" for v in values):
            yield ("args", flag), f"args.{flag} takes a text or a list of them; put it in quotes"


def _mounts(scenario: Scenario, folder: Path) -> Iterator[_Conflict]:
    taken = set()
    for index, mount in enumerate(scenario.mounts):
        ((place, source),) = sources_by_place([mount], folder).items()
        # An absolute path need exist only on the machine that runs the case.
        if not (mount.startswith(("/", "~")) or os.path.exists(source)):
            yield ("mounts", index), f"mounts: there is no {source}; check the path"
        if place in taken:
            yield ("mounts", index), f"mounts: two are at {place}; keep one"
        taken.add(place)


def _container(scenario: Scenario) -> Iterator[_Conflict]:
    container = scenario.container
    if container.entrypoint and scenario.entrypoint != "serve":
        cause = f"replaces `vllm serve`, which the entrypoint {scenario.entrypoint} does not run"
        yield ("container", "entrypoint"), f"container.entrypoint {cause}; remove it"
    if container.ipc == "host" and scenario.shm_size != Scenario.model_fields["shm_size"].default:
        yield (
            ("shm_size",),
            "with `ipc: host`, /dev/shm has the size of the host's; remove shm_size",
        )


def _mixes(scenario: Scenario, folder: Path, adapters: list[str]) -> Iterator[_Conflict]:
    for index, load in enumerate(scenario.load):
        path = ("load", index, "mix")
        if load.mix and scenario.entrypoint == "offline":
            yield path, "load.mix needs a server; remove it"
        if load.mix and scenario.shutdown.when == "startup" and not scenario.shutdown.restart:
            yield path, "a server that is stopped during startup gets no mix to check; remove it"
        for number, kind in enumerate(load.mix):
            if kind.adapter and kind.adapter not in adapters:
                fix = did_you_mean(kind.adapter, adapters) if adapters else "add it as NAME=PATH"
                cause = f"args.lora-modules has no adapter '{kind.adapter}'; {fix}"
                yield (*path, number, "adapter"), f"load.mix: {cause}"
            elif kind.adapter and not scenario.flags.get("enable-lora"):
                cause = "an adapter needs `enable-lora: true` under `args`; add it"
                yield (*path, number, "adapter"), f"load.mix: {cause}"
            if isinstance(kind.image, str):
                try:
                    require_file(folder / kind.image)
                    picture_url(folder / kind.image)
                except UsageError as error:
                    yield (*path, number, "image"), f"load.mix.image: {error}"
