"""What has to be the same for one run of a case to say something about another."""

import json
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import ValidationError

from harness.core.cache import digest
from harness.core.recording.format import Manifest, ModelFields
from harness.core.recording.secrets import Masker
from harness.scenario.identity import keys_for_history
from harness.scenario.load import STEP_KEYS
from harness.scenario.roles import keys_of_role
from harness.scenario.schema import COMMENTARY, Scenario
from harness.scenario.steps import step_from
from harness.scenario.values import written_secrets

# These change what a failure is called, or whether the case runs, and not what it does.
_NO_BEARING = {*COMMENTARY, "requires", "plugin_flags"}


class Setting(NamedTuple):
    """Everything but the vLLM version that must match for two runs of a case to be compared."""

    scenario: str  # a digest
    device: str
    model: str | None  # like the hardware, unknown if it never got as far as a launch
    hardware: str | None
    is_strict: bool
    patches: tuple[str, ...]

    def differences(self, other: "Setting") -> list[str]:
        """Returns the names of the parts that differ."""
        names = ("scenario", "device", "model", "hardware", "strictness", "patch")
        return [name for name, a, b in zip(names, self, other, strict=True) if a != b]


def setting_of(manifest: Manifest) -> Setting:
    has_launched = "target" in manifest
    return Setting(
        scenario_digest(manifest["scenario"]),
        str(manifest["device"]),
        _model(manifest["model"]) if has_launched else None,
        _hardware(manifest) if has_launched else None,
        bool(manifest.get("strict")),
        tuple(patch["digest"] for patch in manifest.get("target", {}).get("patches") or ()),
    )


def scenario_digest(keys: dict[str, Any]) -> str:
    """Returns a digest of the scenario's keys that affect what a run does."""
    kept = {k: v for k, v in keys.items() if k not in _NO_BEARING}
    if kept.get("container"):  # its image is the vLLM under test, which a history sees change
        kept["container"] = kept["container"] | {"image": None}
    return _digest(json.dumps(kept))


def requirements_of(manifest: Manifest) -> str:
    """Returns the scenario's `requires` in a form that can be compared."""
    requires = manifest["scenario"].get("requires") or {}
    return str(sorted(item for item in requires.items() if item[1] is not None))


@lru_cache(maxsize=4096)
def _digest(text: str) -> str:
    """Hashes a scenario without its defaults, so that a new key does not end the history."""
    keys = json.loads(text)
    keys = Masker(written_secrets(keys)).value(keys)  # an older harness masked fewer
    try:
        scenario = Scenario.model_validate(keys)
    except ValidationError:
        return digest(keys)
    return digest(keys_for_history(scenario))


def _model(model: ModelFields) -> str:
    name = model["name"] + (f"@{revision[:10]}" if (revision := model.get("revision")) else "")
    if model.get("dummy_weights"):
        name += ", dummy weights"
    if layers := model.get("layers"):
        name += f", {layers[0]} layers"
    return name


def _hardware(manifest: Manifest) -> str:
    """Names the GPU models, or the CPU. The driver is left out, since it may cause a regression."""
    if url := manifest.get("url"):
        return f"the running server at {url}"
    gpus = Counter(gpu["name"] for gpu in manifest.get("gpus") or ())
    parts = [f"{count} x {name}" for name, count in sorted(gpus.items())]
    parts = parts or [f"{manifest.get('host', {}).get('architecture', '')} {manifest['device']}"]
    if manifest.get("share_gpu"):
        parts.append("shared")
    return ", ".join(parts).strip()


def traits_of(manifest: Manifest) -> Iterator[str]:
    """Yields what failing cases may share, the most useful first. Each reads well after "all"."""
    keys, servers = manifest["scenario"], manifest.get("servers")
    if url := manifest.get("url"):  # the scenario need not say how that server runs
        yield from (f"at {url}", f"on vLLM {manifest['target']['version']}")
        return
    if not servers:
        yield from _traits_of_server(manifest)
        return
    yield "with prefill and decode"
    yield from ["through a router"] if keys.get("router") else ()
    traits: dict[str, None] = {}
    for one in (one for one in servers if one["role"] in keys["roles"]):
        own = keys_of_role(keys, one["role"]) | {"fault": keys.get("fault")}
        nodes = [manifest["nodes"][number] for number in one["nodes"]]
        alone = manifest | {"scenario": own, "nodes": nodes, "topology": one["topology"]}
        traits |= dict.fromkeys(_traits_of_server(alone | {"mode": one["mode"]}))
    yield from (trait for trait in traits if trait != "on one rank")


def _traits_of_server(manifest: Manifest) -> Iterator[str]:
    scenario, topology = manifest["scenario"], manifest["topology"]
    sizes = {name: topology[name] for name in ("dp", "tp", "pp") if topology[name] > 1}
    if (balancing := scenario.get("parallel", {}).get("load_balancing", "internal")) != "internal":
        yield f"with {balancing} load balancing"
    if topology["ep"]:
        yield "with EP"
    if dcp := topology.get("dcp"):
        sizes = {"dcp": dcp} | sizes
    yield from (f"with {name.upper()}" for name in sizes)
    yield "on more than one rank" if sizes else "on one rank"
    yield "in eager mode" if manifest["mode"] == "eager" else "with CUDA graphs"
    if manifest["mode"] not in ("eager", "graph"):
        yield f"in {manifest['mode']} mode"
    if len(manifest["nodes"]) > 1:
        yield "on several nodes"
    yield "with a server" if scenario["entrypoint"] == "serve" else "without a server"
    yield from (f"with {name}={size}" for name, size in sizes.items())
    if manifest["model"].get("has_experts"):
        yield "with a mixture of experts"
    yield f"with the model {manifest['model']['name']}"
    for name, value in scenario["args"].items():
        flag = f"with --{name.lstrip('-')}"
        yield flag if value is True else f"{flag}={value}"
    yield from (f"with {name}={value}" for name, value in scenario["env"].items())
    loads = scenario["load"] if isinstance(scenario["load"], list) else [scenario["load"]]
    yield from (f"under a {load['pattern']} load" for load in loads)
    kinds = [kind for load in loads for kind in load.get("mix", ())]
    features = [
        key for key in ("adapter", "image", "json_schema", "tools") for k in kinds if k.get(key)
    ]
    yield from (f"with {key} in the mix" for key in dict.fromkeys(features))
    steps = (step_from(one) for load in loads for key in STEP_KEYS for one in load.get(key, ()))
    yield from (f"with the step {name}" for name in dict.fromkeys(step.name for step in steps))
    if scenario.get("fault"):
        yield "with a fault injected"
    if (when := scenario.get("shutdown", {}).get("when", "idle")) != "idle":
        yield f"stopped during {when}"
    yield from (f"on {gpu['name']}" for gpu in manifest.get("gpus") or ())
    if manifest.get("driver"):
        yield f"with the driver {manifest['driver']}"
    yield f"on vLLM {manifest['target']['version']}"
