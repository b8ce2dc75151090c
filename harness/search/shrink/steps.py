"""The ways in which a case can be smaller. Each label reads on from "it passes"."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

from harness.core import cache
from harness.core.compat.flags import canonical_flag
from harness.core.pooling import PATHS
from harness.core.recording.secrets import Masker
from harness.core.text import counted, duration
from harness.scenario.accuracy import Accuracy
from harness.scenario.document import KeyPath
from harness.scenario.load import AROUND_CAPTURE_SIZES, KEYS_BY_PATTERN, Load, for_api
from harness.scenario.schema import Parallel
from harness.scenario.sections import TINY_MODELS
from harness.scenario.values import written_secrets
from harness.scenario.writing import Keys, with_key, with_stand_in, with_topology

_LEAST_LOAD = {"requests": 1, "prompt_tokens": 1, "output_tokens": 1}
_LAYERS = (1, 2, 4, 8, 16)
# Without these the model cannot be had, which says nothing about the bug.
_FOR_ACCESS = ("hf-token", "HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")
_FOR_POOLING = ("runner", "convert", "task")


class ShrinkStep(NamedTuple):
    """A smaller scenario, with a label that says what was changed."""

    label: str
    keys: Keys

    @property
    def name(self) -> str:
        """Its name in the journal."""
        return cache.digest(self.keys)


@dataclass(frozen=True)
class _LazySteps(Sequence[ShrinkStep]):
    """A step for each number, made when it is needed. A search tries few of 100,000."""

    numbers: Sequence[int]
    step: Callable[[int], ShrinkStep]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        return self.step(self.numbers[index])


@dataclass(frozen=True)
class OrderedSteps:
    """Steps that exclude each other, from the smallest case up to the nearest."""

    steps: Sequence[ShrinkStep]
    is_shortcut: bool = False  # it only saves runs: other dimensions lead there in smaller steps

    @property
    def name(self) -> str:
        return self.steps[0].label


@dataclass(frozen=True)
class RemovableItems:
    """Items of a scenario that can each be left out."""

    name: str
    items: Sequence[Any]
    without: Callable[[Sequence[Any]], ShrinkStep]


Dimension = OrderedSteps | RemovableItems


def dimensions(keys: Keys, has_experts: bool) -> list[Dimension]:
    """Returns the dimensions in which the scenario can shrink, the largest savings first."""
    found = (
        *_ranks(keys),
        *_model(keys, has_experts),
        *_mode(keys),
        *_load(keys),
        *_settings(keys),
    )
    return [
        dimension
        for dimension in found
        if (dimension.items if isinstance(dimension, RemovableItems) else dimension.steps)
    ]


def swaps(keys: Keys) -> Iterator[ShrinkStep]:
    """Yields EP over TP in place of DP. It is no smaller, but tells a bug of EP from one of DP."""
    parallel = Parallel(**keys.get("parallel", {}))
    if parallel.ep and parallel.dp > 1 and parallel.tp == 1:
        swapped = with_topology(keys, replace(parallel.topology, dp=1, tp=parallel.dp))
        yield ShrinkStep(f"with EP over TP {parallel.dp} in place of DP", swapped)


def _ranks(keys: Keys) -> Iterator[Dimension]:
    parallel = Parallel(**keys.get("parallel", {}))
    for name in sorted(("dp", "pp", "tp"), key=lambda name: -getattr(parallel, name)):
        size = getattr(parallel, name)
        sizes = [n for n in range(1, size) if name != "tp" or size % n == 0]
        yield OrderedSteps([_with_size(keys, name, n) for n in sizes])
    fewer = (n for n in range(1, parallel.dcp) if parallel.dcp % n == 0)
    yield OrderedSteps([_with_size(keys, "dcp", n) for n in fewer])
    yield _switch("on one node", keys, ("nodes",))
    if parallel.ep:
        yield OrderedSteps(
            [ShrinkStep("without EP", with_topology(keys, replace(parallel.topology, ep=False)))]
        )


def _with_size(keys: Keys, name: str, size: int) -> ShrinkStep:
    topology = Parallel(**keys["parallel"] | {name: size}).topology
    label = f"with {name.upper()} {size}"
    if name == "tp" and topology.dcp > 1:
        dcp = Parallel(**keys["parallel"]).topology.dcp_for(size)
        topology, label = replace(topology, dcp=dcp), f"{label} and DCP {dcp}"
    if topology.ep and topology.dp * topology.tp == 1:
        topology, label = replace(topology, ep=False), f"{label}, and so without EP"
    return ShrinkStep(label, with_topology(keys, topology))


def _model(keys: Keys, has_experts: bool) -> Iterator[Dimension]:
    model, name = keys["model"], keys["model"]["name"]
    if name in TINY_MODELS:
        dense = ShrinkStep("with a dense model", keys | {"model": {"name": "tiny-dense"}})
        if name != "tiny-dense":
            yield OrderedSteps([dense])
        return
    tiny = with_stand_in(keys, {"name": "tiny-moe" if has_experts else "tiny-dense"})
    yield OrderedSteps([ShrinkStep("with the tiny model", tiny)])
    if model.get("weights") != "dummy":
        yield OrderedSteps(
            [ShrinkStep("with dummy weights", with_key(keys, ("model", "weights"), "dummy"))]
        )
        return
    fewer = [n for n in _LAYERS if n < model.get("layers", _LAYERS[-1] + 1)]
    yield _numbers(keys, ("model", "layers"), fewer, lambda n: counted(n, "layer"))


def _mode(keys: Keys) -> Iterator[Dimension]:
    if keys.get("mode") != "eager" and "script" not in keys:
        yield OrderedSteps([ShrinkStep("in eager mode", keys | {"mode": "eager"})])


def _load(keys: Keys) -> Iterator[Dimension]:
    loads = keys.get("load", [])
    one = [for_api(_LEAST_LOAD, load.get("api")) for load in loads[:1]]
    if loads != one:
        least = ShrinkStep("with one request of one token", keys | {"load": one})
        yield OrderedSteps([least], is_shortcut=True)
    if len(loads) > 1:
        mask = Masker(written_secrets(keys)).value
        yield _list(keys, ("load",), lambda load: f"the load {json.dumps(mask(load))}")
    for index, own in enumerate(loads):
        load, path = Load.model_validate(own), ("load", index)
        names = load.own_keys
        of = f" in load {index + 1}" if len(loads) > 1 else ""
        if load.pattern != "burst":
            plain = {key: value for key, value in own.items() if key in KEYS_BY_PATTERN["burst"]}
            count = {"sweep": max(load.sizes), "soak": load.concurrency}.get(load.pattern)
            plain |= {"requests": count} if count else {}
            yield OrderedSteps(
                [
                    ShrinkStep(
                        f"with a burst in place of {load.pattern}", with_key(keys, path, plain)
                    )
                ]
            )
        if "sizes" in names and len(load.sizes) > 1:
            listed = with_key(keys, (*path, "sizes"), own.get("sizes", AROUND_CAPTURE_SIZES))
            yield _list(listed, (*path, "sizes"), "the size {}".format)
        if len(load.mix) > 1:
            yield _list(keys, (*path, "mix"), lambda kind: f"the kind {json.dumps([*kind])}")
        for key, values, words in _amounts(load):
            if key in names:
                yield _numbers(keys, (*path, key), values, words, of)
        for key in ("mix", "sampling", "api", "stream", "limits"):
            if not (key == "api" and load.is_pooling):
                yield _switch(f"without `{key}`{of}", keys, (*path, key))


def _amounts(load: Load) -> Iterator[tuple[str, Sequence[int], Callable[[int], str]]]:
    yield "requests", range(1, load.requests), lambda n: counted(n, "request")
    yield "concurrency", range(1, load.concurrency), "{} at a time".format
    yield "waves", range(2, load.waves), "{} waves".format
    yield "duration", _powers_below(load.duration), lambda n: f"a soak of {duration(n)}"
    for key, longest in (
        ("prefix", load.prefix_tokens),
        ("prompt", load.prompt_tokens[1]),
        ("output", load.output_tokens[1]),
    ):
        yield f"{key}_tokens", _powers_below(longest), partial(counted, noun=f"{key} token")


def _settings(keys: Keys) -> Iterator[Dimension]:
    paths: list[KeyPath] = [
        (section, name)
        for section in ("args", "env", "container")
        for name in keys.get(section, {})
        if not {name, canonical_flag(name)} & {*_FOR_ACCESS}
        and (section, name) != ("container", "image")
    ]
    if any(load.get("api") in PATHS for load in keys.get("load", ())):  # it would get no answer
        paths = [path for path in paths if canonical_flag(str(path[1])) not in _FOR_POOLING]
    sections = ("outputs", "accuracy", "fault", "shutdown", "limits")
    paths += [(key,) for key in sections if key in keys]
    yield RemovableItems("settings", paths, partial(_without_settings, keys))
    if "accuracy" in keys:  # not its limit, since fewer samples only hide a drop
        fewer = _powers_below(Accuracy.model_validate(keys["accuracy"]).concurrency)
        at_once = partial(counted, noun="request")
        yield _numbers(keys, ("accuracy", "concurrency"), fewer, at_once, " of lm-eval at once")
    others = json.dumps({key: value for key, value in keys.items() if key != "mounts"})
    if not any(mount.rpartition(":")[2] in others for mount in keys.get("mounts", ())):
        yield _switch("without mounts", keys, ("mounts",))


def _without_settings(keys: Keys, paths: Sequence[KeyPath]) -> ShrinkStep:
    def name(path: KeyPath) -> str:
        if path[0] == "args":
            return f"--{canonical_flag(str(path[1]))}"
        return str(path[1]) if path[0] == "env" else f"`{'.'.join(map(str, path))}`"

    smaller = reduce(lambda keys, path: with_key(keys, path, None), paths, keys)
    return ShrinkStep(f"without {', '.join(map(name, paths))}", smaller)


def _list(keys: Keys, path: KeyPath, name: Callable[[Any], str]) -> RemovableItems:
    whole: Any = keys
    for key in path:
        whole = whole[key]

    def without(places: Sequence[int]) -> ShrinkStep:
        kept = [item for place, item in enumerate(whole) if place not in places]
        many = f"{len(places)} entries of `{path[-1]}`"
        gone = name(whole[places[0]]) if len(places) == 1 else many
        return ShrinkStep(f"without {gone}", with_key(keys, path, kept))

    return RemovableItems(str(path), range(len(whole)), without)


def _numbers(
    keys: Keys, path: KeyPath, values: Sequence[int], words: Callable[[int], str], of: str = ""
) -> OrderedSteps:
    return OrderedSteps(
        _LazySteps(values, lambda n: ShrinkStep(f"with {words(n)}{of}", with_key(keys, path, n)))
    )


def _switch(label: str, keys: Keys, path: KeyPath) -> OrderedSteps:
    """Returns the step that removes a key, or no step if the key is absent."""
    smaller = with_key(keys, path, None)
    return OrderedSteps([ShrinkStep(label, smaller)] if smaller != keys else [])


def _powers_below(limit: float) -> list[int]:
    return [1 << n for n in range(int(limit).bit_length()) if 1 << n < limit]
