"""Which model a case runs here, with its adapters and draft model, and where their files are."""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from harness.core import cache, downloads
from harness.core.compat.flags import (
    ADAPTER,
    DRAFT,
    TOKENIZER,
    Companion,
    companions_in,
    speculates,
)
from harness.core.compat.model_config import ModelFiles, length_in
from harness.core.compat.versions import Feature, has
from harness.core.errors import CannotRunHere, MachineError, UsageError
from harness.core.plan import Snapshot
from harness.core.target import Target
from harness.core.topology import Topology
from harness.scenario.cases import Case
from harness.scenario.consistency import model_folder
from harness.scenario.schema import Scenario
from harness.scenario.sections import Model, mounted_from, sources_by_place
from harness.scenario.step_needs import adapters_of_steps
from harness.targets.tiny_models import tiny_model

_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_EXPERT_COUNTS = ("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts")
_HEAD_COUNTS = ("num_attention_heads", "n_head", "n_heads")
_TEXT_MODELS = ("text_config", "llm_config", "language_config")


_CONFIGS = {
    ADAPTER: "adapter_config.json",
    DRAFT: "config.json",
    TOKENIZER: "tokenizer_config.json",
}


_SHORTEST_CONTEXT = 512


@dataclass(frozen=True)
class ReadyModel:
    """The model that a case runs, with its files on this machine."""

    name: str
    folder: str
    dummy_weights: bool
    stands_in_for: str | None = None
    revision: str | None = None
    mounts: tuple[str, ...] = ()  # the host's folders that a container needs to read it
    dtype: str | None = None
    has_experts: bool = False
    layers: tuple[int, int] | None = None  # how many run, of how many
    # The path for vLLM of each adapter, draft model and tokenizer, by what the scenario calls it.
    companions: dict[str, str] = field(default_factory=dict)
    must_accept_drafts: bool = False
    # For each folder that this host has without its weights, where the nodes get the whole.
    remote: dict[str, Snapshot | str] = field(default_factory=dict)


class RemoteNodes(NamedTuple):
    """Nodes that do not see this host's files."""

    copy: Callable[[str], Path]  # a folder of theirs to this host, without its weights
    in_image: bool


def choose_model(case: Case, device: str, tiny: bool) -> Model:
    """Returns the scenario's model, or its stand-in on the CPU and with `tiny`."""
    scenario = case.scenario
    if scenario.stand_in and (tiny or device == "cpu"):
        return scenario.stand_in
    if tiny and not scenario.model.is_tiny:
        raise CannotRunHere("the tiny option needs a stand_in, and this scenario has none")
    return scenario.model


def prepare_model(
    model: Model,
    case: Case,
    device: str,
    token: str | None,
    check: Callable[[ModelFiles], None] = lambda _: None,
    nodes: RemoteNodes | None = None,
) -> ReadyModel:
    """Generates, finds or downloads a model's files. `check` comes before any weights."""
    scenario, revision = case.scenario, None
    previewed: list[ModelFiles] = []
    origin: Snapshot | str | None = None
    mounted = mounted_from(model.name, sources_by_place(scenario.mounts, case.file.parent))

    def preview(folder: Path, names: list[str]) -> None:
        previewed.append(ModelFiles(_read(folder), names))
        check(previewed[0])

    if model.is_tiny:
        topology = common_topology(scenario, has_stand_in=model != scenario.model)
        folder = tiny_model(model.name, topology, context_for(case))
        mounts = {folder}
    elif nodes and mounted and not mounted.is_dir():
        origin = model.name if nodes.in_image else str(mounted)
        folder = nodes.copy(origin)
        mounts = {folder}
    elif local := _local_folder(model, mounted, case):
        folder, mounts = local, {local} if nodes else folders_behind(local)
    elif nodes:
        from harness.targets import hub  # slow to import

        folder, origin = hub.describe(model, token)
        mounts, revision = {folder}, origin.commit
    else:
        from harness.targets import hub  # slow to import, and most CPU runs never need it

        memory = psutil.virtual_memory().total // sum(
            r.scenario.parallel.dp for r in scenario.replicas
        )
        folder = hub.download(model, token, memory if device == "cpu" else None, preview=preview)
        mounts, revision = {hub.hub_cache()}, folder.name
    files = previewed[0] if previewed and downloads.is_dry_run() else _files_in(folder)
    if isinstance(origin, Snapshot):
        files = ModelFiles(files.config, origin.files)
    if not previewed:
        check(files)
    layers = None
    if model.layers:
        folder, full = _with_fewer_layers(folder, files, model.layers)
        mounts, layers = {folder} if nodes else mounts | {folder}, (min(model.layers, full), full)
        origin = None  # the copy has no weights, and is sent
    return ReadyModel(
        name=model.name,
        folder=str(folder),
        dummy_weights=model.has_dummy_weights,
        stands_in_for=None if model == scenario.model else scenario.model.name,
        revision=revision,
        mounts=tuple(sorted(map(str, mounts))),
        dtype=model.dtype,
        has_experts=_has_experts(files.config),
        layers=layers,
        remote={str(folder): origin} if origin else {},
    )


def common_topology(scenario: Scenario, has_stand_in: bool = False) -> Topology:
    """Gives sizes that those of every role divide, so that one generated model fits them all."""
    each = [replica.scenario.topology_with(has_stand_in) for replica in scenario.replicas]
    dp, tp, pp = (math.lcm(*(getattr(one, key) for one in each)) for key in ("dp", "tp", "pp"))
    kv_heads = math.gcd(*(max(1, one.tp // one.dcp) for one in each if one.dcp > 1)) or tp
    return replace(each[-1], dp=dp, tp=tp, pp=pp, dcp=tp // kv_heads)


def with_companions(
    model: ReadyModel, case: Case, flags: dict[str, Any], token: str | None, target: Target
) -> ReadyModel:
    """Adds the adapters, draft model and tokenizer that `flags`, as vLLM gets them, name."""
    is_dummy = model.dummy_weights or flags.get("load-format") == "dummy"
    paths, mounts, in_image = dict(model.companions), set(model.mounts), bool(target.image_id)
    remote = dict(model.remote)
    for companion in (*companions_in(flags), *adapters_of_steps(case.scenario)):
        paths[companion.key], folders = locate(
            companion, case, token, is_dummy, in_image, remote if target.files else None
        )
        mounts |= set(map(str, folders))
    is_checked = speculates(flags) and not is_dummy and case.scenario.entrypoint == "serve"
    is_checked &= has(target.version, Feature.DRAFT_COUNTERS)
    return replace(
        model,
        companions=paths,
        mounts=tuple(sorted(mounts)),
        must_accept_drafts=is_checked,
        remote=remote,
    )


def _local_folder(model: Model, mounted: Path | None, case: Case) -> Path | None:
    if mounted and not mounted.is_dir():
        raise MachineError(f"the model {model.name} is not here: there is no folder {mounted}")
    return mounted.resolve() if mounted else model_folder(model, case.file.parent)


def context_for(case: Case) -> int:
    """Returns a context length that holds the case's longest request and its max-model-len."""
    users = (*case.scenario.load, case.scenario.outputs)
    longest = max(user.context_needed for user in users if user)
    needed = max(longest + 1, _SHORTEST_CONTEXT)
    lengths = (length_in(role.scenario.flags) or 0 for role in case.by_role)
    return max(1 << (needed - 1).bit_length(), *lengths)


def locate(
    companion: Companion,
    case: Case,
    token: str | None,
    is_dummy: bool,
    in_image: bool,
    remote: dict[str, Snapshot | str] | None = None,
) -> tuple[str, set[Path]]:
    """Finds or fetches an adapter, a draft model or a tokenizer, before a device is taken.

    Returns its path for vLLM, and the folders that a container needs beside the scenario's mounts.
    For nodes that do not see this host's files, `remote` gets what they have to fetch.
    """
    role, source, _, _ = companion
    if mounted := mounted_from(source, sources_by_place(case.scenario.mounts, case.file.parent)):
        if remote is None or mounted.exists():
            _require(companion, mounted)
        return source if in_image else str(mounted), set()
    local = case.file.parent / os.path.expanduser(source)
    if in_image and source.startswith("/") and not os.path.exists(local):
        return source, set()  # the image may have it, which the container's check will show
    if source.startswith(("/", ".", "~")) or os.path.exists(local):
        _require(companion, local)
        local = local.resolve()
        return str(local), folders_behind(local) if remote is None else {local}

    from harness.targets import hub  # slow to import

    has_weights = role == ADAPTER or (role == DRAFT and not is_dummy)
    model = Model.model_construct(
        name=source, revision=companion.revision, weights="real" if has_weights else "dummy"
    )
    if remote is None:
        folder = hub.download(model, token, None, role, _CONFIGS[role])
    else:
        folder, snapshot = hub.describe(model, token, role, _CONFIGS[role])
        remote[str(folder)] = snapshot
    if not downloads.is_dry_run():
        _require(companion, folder)
    return str(folder), {hub.hub_cache() if remote is None else folder}


def folders_behind(path: Path) -> set[Path]:
    """Returns a path and the folders that its symbolic links lead to."""
    files = path.iterdir() if path.is_dir() else ()
    return {path} | {file.resolve().parent for file in files if file.is_symlink()}


def _require(companion: Companion, path: Path) -> None:
    what = f"the {companion.role} {companion.name or companion.source}"
    if not os.path.exists(path):
        raise MachineError(f"{what} is not here: there is no {path}")
    if companion.role == ADAPTER and not (path / _CONFIGS[ADAPTER]).is_file():
        raise MachineError(f"{what} is no LoRA adapter: {path} has no {_CONFIGS[ADAPTER]}")


def _has_experts(config: dict[str, Any]) -> bool:
    parts = _language_parts(config)
    return any(part.get(key) not in (None, 0, 1) for part in parts for key in _EXPERT_COUNTS)


def attention_heads(folder: Path) -> int | None:
    counts = [part.get(key) for part in _language_parts(_read(folder)) for key in _HEAD_COUNTS]
    return next((count for count in reversed(counts) if type(count) is int), None)


def _with_fewer_layers(folder: Path, original: ModelFiles, layers: int) -> tuple[Path, int]:
    """Returns a copy of a model with at most `layers` layers, and how many the original has.

    Unlike --hf-overrides, this works with every vLLM.
    """
    config, counts = deepcopy(original.config), []
    for part in _language_parts(config):
        for key in (key for key in _LAYER_COUNTS if type(part.get(key)) is int):
            counts.append(part[key])
            part[key] = min(layers, part[key])
            for name, value in part.items():
                # Such as `layer_types`, which must have an entry for each layer.
                if isinstance(value, list) and len(value) == counts[-1] and "token" not in name:
                    part[name] = value[:layers]
    if not counts:
        raise UsageError(f"{folder / 'config.json'} gives no number of layers to limit")
    files = sorted({name.partition("/")[0] for name in original.names} - {"config.json"})

    def write(copy: Path) -> None:
        (copy / "config.json").write_text(json.dumps(config))
        for name in files:
            if (folder / name / "config.json").is_file():
                # vLLM refuses a sentence-transformers module that links out of the model.
                shutil.copytree(folder / name, copy / name, copy_function=copy_or_link)
            else:
                (copy / name).symlink_to(folder / name)

    entry = cache.entry_path("models", f"layers-{cache.digest([str(folder), config, files])}")
    return entry if downloads.is_dry_run() else cache.build_once(entry, write), counts[-1]


def copy_or_link(source: str, destination: str) -> None:
    (shutil.copyfile if source.endswith(".json") else os.symlink)(source, destination)


def _files_in(folder: Path) -> ModelFiles:
    return ModelFiles(_read(folder), [file.name for file in folder.glob("*")])


def _read(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        return {}  # vLLM has other formats too, and its own words for a broken one
    return config if isinstance(config, dict) else {}


def _language_parts(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields a config, and the text model's config within a multimodal one."""
    yield config
    yield from (config[key] for key in _TEXT_MODELS if isinstance(config.get(key), dict))
