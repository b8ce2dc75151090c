"""From a scenario back to the keys and the text of a file, with or without changes."""

import copy
import io
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from harness.core.compat.flags import (
    DCP_FLAG,
    MULTI_RANK_FLAGS,
    PARALLEL_FLAGS,
    canonical_flag,
    dcp_in,
    is_model_specific,
)
from harness.core.recording.secrets import MASK
from harness.core.text import printable
from harness.core.topology import Topology
from harness.scenario.accuracy import Accuracy
from harness.scenario.consistency import conflicts, model_folder
from harness.scenario.document import KeyPath
from harness.scenario.load import REQUIRED_KEYS, Load
from harness.scenario.schema import COMMENTARY, Parallel, Role, Scenario
from harness.scenario.sections import Model, mounted_from, sources_by_place
from harness.scenario.spelling import is_mistakable
from harness.scenario.values import texts_in

Keys = dict[str, Any]
_ONE_ENTRY_A_LINE = ("args", "env")
_ANY_KEY_WILL_DO = ("api-key", "VLLM_API_KEY")
_FOUND_BY_THE_HARNESS = ("hf-token", "HF_TOKEN")


def keys_of(scenario: Scenario) -> Keys:
    """Returns the keys that differ from their defaults. `load` is always a list."""
    keys = _differing(scenario)
    if not scenario.script:
        keys["load"] = [_differing(load) for load in scenario.load]
    return keys


def _differing(section: BaseModel) -> Keys:
    keys: Keys = {}
    for name, dumped in section.model_dump(mode="json").items():
        value, field = getattr(section, name), type(section).model_fields[name]
        if value == field.default and not (isinstance(section, Load) and name in REQUIRED_KEYS):
            continue
        if isinstance(value, Role):  # a default that it writes out overrides the scenario's value
            keys[name] = {k: v for k, v in dumped.items() if (k, v) != ("replicas", 1)}
        elif isinstance(value, BaseModel):
            keys[name] = _differing(value)
        elif isinstance(value, list) and value and isinstance(value[0], BaseModel):
            keys[name] = [_differing(item) for item in value]
        elif isinstance(value, dict) and any(isinstance(one, BaseModel) for one in value.values()):
            keys[name] = {key: _differing(one) for key, one in value.items()}
        else:
            keys[name] = int(dumped) if type(dumped) is float and dumped % 1 == 0 else dumped
    return keys


def valid_scenario(keys: Keys, folder: Path) -> Scenario | None:
    """Returns the scenario that the keys make, or None if they have any mistake."""
    try:
        scenario = Scenario.model_validate(keys)
    except ValidationError:
        return None
    return None if any(conflicts(scenario, folder)) else scenario


def with_absolute_paths(keys: Keys, folder: Path) -> Keys:
    """Makes the keys' paths absolute, so that the file can be kept in any folder."""

    def placed(word: str) -> str:
        return os.path.abspath(folder / word) if os.path.isfile(folder / word) else word

    keys, sources = with_files(keys, placed), sources_by_place(keys.get("mounts", []), folder)
    for key in {"model", "stand_in"} & keys.keys():
        model = Model.model_validate(keys[key])
        if not mounted_from(model.name, sources) and (path := model_folder(model, folder)):
            keys[key] = _differing(model) | {"name": str(path)}
    if sources:
        keys["mounts"] = [s if s == place else f"{s}:{place}" for place, s in sources.items()]
    return keys


def with_files(keys: Keys, change: Callable[[str], str]) -> Keys:
    """A copy, with each word changed that may name a file of the scenario's own."""

    def load(old: Keys) -> Keys:
        new = old | {"file": change(old["file"])} if "file" in old else dict(old)
        if "command" in old:
            new["command"] = [*map(change, old["command"])]
        if "mix" in old:
            new["mix"] = [
                kind | {"image": change(kind["image"])} if type(kind.get("image")) is str else kind
                for kind in old["mix"]
            ]
        return new

    if "accuracy" in keys and Accuracy.model_validate(keys["accuracy"]).is_own_file:
        keys = keys | {"accuracy": keys["accuracy"] | {"task": change(keys["accuracy"]["task"])}}
    if isinstance(keys.get("router"), list):
        keys = keys | {"router": [*map(change, keys["router"])]}
    if "script" in keys:
        return keys | {"script": [*map(change, keys["script"])]}
    return keys | {"load": [*map(load, keys["load"])]}


def without_masks(keys: Keys, prefix: str = "") -> Keys:
    """Turns each masked secret into `${NAME}`, unless the case can do without its value."""
    keys = dict(keys)
    if roles := keys.get("roles"):  # each may have another value under the same name
        keys["roles"] = {role: without_masks(own, f"{role}_") for role, own in roles.items()}
    for section in keys.keys() & _ONE_ENTRY_A_LINE:
        entries = {}
        for name, value in keys[section].items():
            flag = name.lstrip("-").replace("_", "-") if section == "args" else name
            if flag in _ANY_KEY_WILL_DO or not any(MASK in text for text in texts_in(value)):
                entries[name] = value
            elif flag not in _FOUND_BY_THE_HARNESS:
                entries[name] = "${" + re.sub(r"[-.]", "_", prefix + flag).upper() + "}"
        keys[section] = entries
    return keys


def as_yaml(keys: Keys, heading: Sequence[str] = (), above: Mapping[str, str] | None = None) -> str:
    """Returns a scenario file's text. `heading` and `above`, which is by key, become comments."""
    text = "".join(map(_comment, heading))
    for key in Scenario.model_fields:
        if remark := (above or {}).get(key):
            text += _comment(remark)
        value = keys.get(key)
        if key in ("model", "stand_in") and isinstance(value, dict) and [*value] == ["name"]:
            value = value["name"]
        if key == "load" and isinstance(value, list) and len(value) == 1:
            value = value[0]
        if value not in (None, {}, []) or (key == "outputs" and value == {}):
            text += _entry(key, value)
    return text


class _Representer(SafeRepresenter):
    """Writes YAML without aliases, and quotes text that would be read back as something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> Any:
        needs_quotes = str(tag).endswith(":str") and is_mistakable(value)
        return super().represent_scalar(tag, value, "'" if needs_quotes else style, anchor)


def _entry(key: str, value: Any) -> str:
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer = _Representer
    yaml.width, yaml.sort_base_mapping_type_on_output = 1 << 30, False  # type: ignore[assignment]
    is_inline = isinstance(value, dict | list) and key not in _ONE_ENTRY_A_LINE
    yaml.default_flow_style = None if is_inline else False
    yaml.allow_unicode = False  # escapes keep the file inert in a terminal
    yaml.dump({key: value}, stream)
    return stream.getvalue()


def _comment(text: str) -> str:
    return f"# {' '.join(printable(text).split())}".rstrip() + "\n"


def as_it_runs(scenario: Scenario, has_stand_in: bool, device: str) -> Keys:
    """Returns the keys with the model and mode that really run, to be the same case anywhere."""
    keys = {key: value for key, value in keys_of(scenario).items() if key not in COMMENTARY}
    if has_stand_in:
        keys = with_stand_in(keys, keys.pop("stand_in"))
    if device == "cpu":
        keys.pop("requires", None)
        keys |= {} if scenario.script else {"mode": "eager"}
    return keys


def with_topology(keys: Keys, topology: Topology) -> Keys:
    """Changes the parallel sizes, and drops the keys and flags that no longer fit them."""
    if topology == (before := Parallel(**keys.get("parallel", {})).topology):
        return keys
    sizes = {name: size for name, size in asdict(topology).items() if size is True or size > 1}
    sizes |= {k: v for k, v in keys.get("parallel", {}).items() if k == "load_balancing"}
    keys = with_key(with_key(keys, ("parallel",), sizes or None), ("requires", "gpus"), None)
    if topology.world_size % keys.get("nodes", 1):
        keys = with_key(keys, ("nodes",), None)
    unfit = [*PARALLEL_FLAGS]
    if topology.world_size == 1:
        unfit += MULTI_RANK_FLAGS
    for flag in keys.get("args", {}):
        if canonical_flag(flag).partition(".")[0] in unfit:
            keys = with_key(keys, ("args", flag), None)
        elif canonical_flag(flag) == DCP_FLAG and (before.dcp > 1 or topology.tp != before.tp):
            given = dcp_in(keys["args"]) if before.dcp == 1 else 1  # else it repeats `parallel`
            size = replace(before, dcp=given).dcp_for(topology.tp)
            keys = with_key(keys, ("args", flag), size if size > 1 else None)
    return keys


def with_stand_in(keys: Keys, stand_in: Keys) -> Keys:
    """Replaces the model, and drops the flags and requirements that describe the real one."""

    def general(own: Keys) -> Keys:
        flags = own.get("args", {}).items()
        return {k: v for k, v in flags if not is_model_specific(canonical_flag(k))}

    keys = keys | {"model": stand_in, "args": general(keys)}
    if roles := keys.get("roles"):
        keys["roles"] = {r: with_key(o, ("args",), general(o) or None) for r, o in roles.items()}
    return with_key(keys, ("requires", "gpu_memory"), None)


def with_key(keys: Keys, path: KeyPath, value: Any) -> Keys:
    """Returns a copy with one key set. None removes it, and a section that this leaves empty."""
    changed: Keys = _with_entry(keys, path, value)
    return changed


def _with_entry(whole: Any, path: KeyPath, value: Any) -> Any:
    changed, head, is_mapping = copy.copy(whole), path[0], isinstance(whole, dict)
    if rest := path[1:]:
        value = _with_entry(whole.get(head, {}) if is_mapping else whole[head], rest, value)
    if is_mapping and (value is None or (rest and value == {})):
        changed.pop(head, None)
    else:
        changed[head] = value
    return changed
