"""Mistakes that lie between keys, each of which is fine by itself."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic import JsonValue

from harness.core.compat import flags, ray
from harness.core.compat.flags import companions_in
from harness.core.compat.offloading import DEV_MODE, has_connector
from harness.core.errors import UsageError
from harness.core.text import did_you_mean, require_file
from harness.scenario.document import KeyPath
from harness.scenario.load import SHORTEST_FOR_GROWTH, Limits, Load
from harness.scenario.pooling import pooling_conflicts
from harness.scenario.requests import Request, picture_url, read_replay
from harness.scenario.role_conflicts import load_balancing_conflicts, role_conflicts
from harness.scenario.schema import Scenario
from harness.scenario.sections import (
    EAGER,
    ONE_RANK,
    TINY_MODELS,
    Model,
    Outputs,
    mounted_from,
    sources_by_place,
)
from harness.scenario.step_needs import step_conflicts
from harness.scenario.values import misspelling_in, names_in

_OFFLINE_PATTERNS = ("burst", "one_rank", "waves", "sweep", "shared_prefix")
_UNFIT = {
    "serve": ("script", "placeholder_prompt"),
    "offline": ("script", "shutdown", "fault", "limits", "accuracy", "roles"),
    "script": (
        *("args", "load", "outputs", "shutdown", "fault", "placeholder_prompt"),
        *("limits", "accuracy", "roles"),
    ),
}

_Conflict = tuple[KeyPath, str]
_Reader = Callable[[Path], list[Request]]


def conflicts(
    scenario: Scenario, folder: Path, replay_reader: _Reader = read_replay
) -> Iterator[_Conflict]:
    """Yields the key and the cause of each conflict. Paths start at `folder`."""
    yield from role_conflicts(scenario, folder, lambda server: _of_a_server(server, folder))
    yield from _loads(scenario.for_clients, folder, replay_reader)
    yield from step_conflicts(scenario)
    yield from _offloading(scenario)
    yield from _limits(scenario)
    yield from _ending(scenario)
    yield from _outputs(scenario)
    yield from pooling_conflicts(scenario)
    yield from _accuracy(scenario, folder)
    yield from _entrypoint(scenario, folder)
    if (gpus := scenario.requires.gpus) and gpus < scenario.ranks:
        yield ("requires", "gpus"), "requires.gpus is less than the number of ranks; remove it"


def _of_a_server(scenario: Scenario, folder: Path) -> Iterator[_Conflict]:
    yield from _expert_parallelism(scenario)
    yield from _context_parallelism(scenario)
    yield from _args(scenario)
    yield from _env(scenario)
    yield from _nodes(scenario)
    yield from load_balancing_conflicts(scenario)
    yield from _deployment(scenario, folder)
    for key, model in (("model", scenario.model), ("stand_in", scenario.stand_in)):
        if model and (cause := _model(model, scenario, folder)):
            yield (key,), f"{key}: {cause}"


def model_folder(model: Model, scenario_folder: Path) -> Path | None:
    """The folder that a model names, or None for a hub id or a tiny model."""
    if model.is_tiny:
        return None
    folder = scenario_folder / os.path.expanduser(model.name)
    is_folder = model.name.startswith(("/", ".", "~")) or os.path.isdir(folder)
    return Path(os.path.realpath(folder)) if is_folder else None


def _entrypoint(scenario: Scenario, folder: Path) -> Iterator[_Conflict]:
    entrypoint = scenario.entrypoint
    for key in _UNFIT[entrypoint]:
        if getattr(scenario, key) != Scenario.model_fields[key].default:
            yield (key,), f"`{key}` has no meaning with the entrypoint {entrypoint}; remove it"
    if entrypoint == "script" and scenario.script is None:
        yield ("entrypoint",), "this entrypoint needs `script`; add it"
    if scenario.script and not os.path.isfile(folder / scenario.script[0]):
        cause = f"script: there is no file {folder / scenario.script[0]}"
        yield ("script",), f"{cause}; to give arguments, write a list such as [run.py, --fast]"
    for index, load in enumerate(scenario.load if entrypoint == "offline" else ()):
        if load.pattern not in _OFFLINE_PATTERNS:
            choices = ", ".join(_OFFLINE_PATTERNS)
            yield ("load", index, "pattern"), f"load: {load.pattern} needs a server; use {choices}"
        if load.api == "chat":
            yield ("load", index, "api"), "load.api: chat needs a server; remove it"
        if load.limits.needs_requests or load.limits.memory_growth:
            yield ("load", index, "limits"), "load.limits: only throughput can be seen offline"


def _nodes(scenario: Scenario) -> Iterator[_Conflict]:
    nodes, topology = scenario.nodes, scenario.parallel.topology
    if nodes == 1:
        return
    ranks, engine = topology.world_size, topology.ranks_per_engine
    each, rest = divmod(ranks, nodes)
    if rest:
        cause = f"dp x tp x pp = {ranks} does not divide over {nodes} nodes"
        yield ("nodes",), f"nodes: {cause}; change `parallel` or `nodes`"
    elif each % engine and engine % each:
        cause = f"a node of {each} ranks holds neither whole engines of {engine} nor an even part"
        yield ("nodes",), f"nodes: {cause} of one; change `parallel` or `nodes`"
    if scenario.entrypoint != "serve":
        yield ("nodes",), "nodes: only a server has headless nodes; remove it, or the entrypoint"
    if scenario.uses_ray:
        yield from ray_conflicts(scenario, nodes)
    if (scenario.requires.gpus or 0) % nodes:
        yield ("requires", "gpus"), f"requires.gpus does not divide over {nodes} nodes; change it"
    if "VLLM_HOST_IP" in scenario.env:
        yield ("env", "VLLM_HOST_IP"), "env.VLLM_HOST_IP differs from node to node; remove it"


def ray_conflicts(scenario: Scenario, nodes: int) -> Iterator[_Conflict]:
    """Yields what keeps a scenario from running on a Ray cluster of so many nodes."""
    dp, executor = scenario.parallel.dp, scenario.flags.get("distributed-executor-backend", "ray")
    if dp > 1 and scenario.flags.get("data-parallel-backend") != "ray":
        cause = "Ray's executor does not put DP engines on other nodes"
        yield ("args",), f"args: {cause}; add `data-parallel-backend: ray`"
    if nodes > dp and executor != "ray":
        cause = f"the {executor} executor cannot spread an engine over Ray's nodes"
        yield ("args",), f"args: {cause}; use `distributed-executor-backend: ray`"
    for name in scenario.env:
        if reason := ray.RESERVED.get(name):
            yield ("env", name), f"env.{name} cannot be set for Ray on several nodes: {reason}"


def _deployment(scenario: Scenario, folder: Path) -> Iterator[_Conflict]:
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


def _model(model: Model, scenario: Scenario, scenario_folder: Path) -> str | None:
    if model.name == "tiny-dense" and scenario.parallel.ep:
        return "tiny-dense has no experts to share; use tiny-moe, or turn parallel.ep off"
    if model.layers and model.layers < scenario.parallel.pp:
        return f"each of {scenario.parallel.pp} pipeline stages needs a layer; raise `layers`"
    if mounted_from(model.name, sources_by_place(scenario.mounts, scenario_folder)):
        return None  # like its mount, it need exist only where the case runs
    if folder := model_folder(model, scenario_folder):
        return None if os.path.isdir(folder) else f"there is no folder {folder}; check the path"
    if model.name.lower().startswith("tiny") and "/" not in model.name and not model.is_tiny:
        return f"there is no model '{model.name}'; {did_you_mean(model.name, TINY_MODELS)}"
    return None


def _expert_parallelism(scenario: Scenario) -> Iterator[_Conflict]:
    parallel = scenario.parallel
    size = parallel.dp * parallel.tp
    if not isinstance(parallel.ep, bool) and parallel.ep != size:
        yield (
            ("parallel", "ep"),
            f"parallel.ep is {parallel.ep}, but vLLM fixes it at dp x tp = {size}; "
            "write `ep: true`, or change dp or tp",
        )
    elif parallel.ep and size == 1:
        yield ("parallel", "ep"), "parallel.ep needs two ranks to share experts; raise dp or tp"


def _context_parallelism(scenario: Scenario) -> Iterator[_Conflict]:
    tp, dcp = scenario.parallel.tp, scenario.parallel.dcp
    if tp % dcp:
        cause = f"parallel.dcp is {dcp}, but it shards the KV cache over TP ranks, and tp is {tp}"
        yield ("parallel", "dcp"), f"{cause}; make tp a multiple of dcp"


def _args(scenario: Scenario) -> Iterator[_Conflict]:
    spellings: dict[str, str] = {}
    for name, value in scenario.args.items():
        flag = flags.canonical_flag(name)
        if (first := spellings.setdefault(flag.removeprefix("no-"), name)) != name:
            yield ("args", name), f"args.{name} repeats args.{first}; keep one"
        elif cause := _flag(flag, value, scenario):
            yield ("args", name), f"args.{name} {cause}"


def _flag(flag: str, value: JsonValue, scenario: Scenario) -> str | None:
    """Says how a flag contradicts the scenario's other keys, if it does."""
    if "\0" in json.dumps(value).replace("\\u0000", "\0"):
        return "holds a NUL character, which no command line can; remove it"
    if flag.startswith("no-") and isinstance(value, bool):
        flag, value = flag.removeprefix("no-"), not value
    topology = scenario.parallel.topology
    keys = flags.PARALLEL_FLAGS | ({flags.DCP_FLAG: "dcp"} if topology.dcp > 1 else {})
    if key := keys.get(flag):
        if value == getattr(topology, key):
            return None
        return (
            f"is {json.dumps(value)}, which contradicts parallel.{key} "
            f"({json.dumps(getattr(topology, key))}); remove it, and set parallel.{key}"
        )
    if flag == "enforce-eager" and value != (scenario.mode == "eager"):
        return "contradicts mode; remove it, and write `mode: eager` or `mode: graph`"
    if scenario.mode != "eager" and flags.sets_graph_mode(flag, value, "NONE"):
        return "turns CUDA graphs off, which contradicts graph mode; write `mode: eager`"
    if scenario.mode in flags.GRAPH_MODES and flags.sets_graph_mode(flag, value):
        return f"sets the graph mode, which `mode: {scenario.mode}` does; keep one"
    if flag in flags.RESERVED_FLAGS and value is not False:
        return f"cannot be set: {flags.RESERVED_FLAGS[flag]}"
    needed = max(load.tokens_per_request for load in scenario.load)
    if flag == "max-model-len" and isinstance(value, int) and 0 < value < needed:
        return f"is {value}, but a request takes {needed} tokens; raise it, or shorten the load"
    return None


def _loads(scenario: Scenario, folder: Path, replay_reader: _Reader) -> Iterator[_Conflict]:
    dp = scenario.parallel.dp
    for index, load in enumerate(scenario.load):
        if load.pattern == "one_rank" and dp == 1:
            yield ("load", index, "pattern"), "load: one_rank needs other ranks; raise parallel.dp"
        elif load.dp_rank >= dp:
            yield ("load", index, "dp_rank"), f"load.dp_rank must be below parallel.dp ({dp})"
        if load.pattern == "concurrency" and load.concurrency > max(
            load.requests, Load().concurrency
        ):
            cause = f"load: {load.requests} requests never reach that concurrency; raise `requests`"
            yield ("load", index, "concurrency"), cause
        if load.file:
            try:
                apis = {request.pooling_api for request in replay_reader(folder / load.file)}
            except UsageError as error:
                yield ("load", index, "file"), f"load.file: {error}"
                continue
            for api in sorted(apis - {load.api if load.is_pooling else None}, key=str):
                fix = f"need `api: {api}`" if api else f"generate, and `api: {load.api}` cannot"
                yield ("load", index, "file"), f"load.file: some of its requests {fix}"


def _offloading(scenario: Scenario) -> Iterator[_Conflict]:
    if not scenario.checks_offloading:
        return
    if scenario.roles or scenario.parallel.load_balancing != "internal":
        cause = "offload resets and reads the engines of one API server"
        yield ("load",), f"load: {cause}; remove it, or `roles` and `parallel.load_balancing`"
    elif not (has_connector(scenario.flags) or scenario.container.entrypoint):
        fix = "add `kv-offloading-size` or `kv-transfer-config` to `args`"
        yield ("load",), f"load: offload needs a connector; {fix}"
    if scenario.env.get(DEV_MODE) == "0":
        cause = "offload evicts through /reset_prefix_cache, which this turns off; remove it"
        yield ("env", DEV_MODE), f"env.{DEV_MODE}: {cause}"
    if scenario.shutdown.when == "startup" and not scenario.shutdown.restart:
        yield ("load",), "a server that is stopped during startup offloads nothing; remove `load`"


def _limits(scenario: Scenario) -> Iterator[_Conflict]:
    if not scenario.limits.memory_growth:
        return
    if sum(load.longest for load in scenario.load) < SHORTEST_FOR_GROWTH:
        cause = f"limits.memory_growth needs {SHORTEST_FOR_GROWTH:g}s of load"
        yield ("limits",), f"{cause}; make `load` longer"
    if scenario.shutdown.when == "startup" and not scenario.shutdown.restart:
        yield ("limits",), "a server that is stopped during startup gets no load; remove `limits`"


def _ending(scenario: Scenario) -> Iterator[_Conflict]:
    fault, ranks = scenario.fault, scenario.parallel.topology.world_size
    if fault and not fault.role and (fault.victim_rank or 0) >= ranks and not scenario.roles:
        yield ("fault", fault.action), f"fault.{fault.action}: the ranks are 0 to {ranks - 1}"
    asked = scenario.shutdown.model_dump(exclude_defaults=True, exclude={"restart"})
    for key in asked if fault else ():
        yield ("shutdown", key), f"after a fault the server must end unasked; remove shutdown.{key}"
    if scenario.shutdown.when != "startup" or scenario.shutdown.restart:
        return
    if scenario.outputs:
        yield ("outputs",), "a server that is stopped during startup has no outputs; remove them"
    if any(load.command or load.limits != Limits() for load in scenario.load):
        yield ("load",), "a server that is stopped during startup gets no load to check; remove it"


def _outputs(scenario: Scenario) -> Iterator[_Conflict]:
    """Refuses a comparison that cannot fail, or cannot pass."""
    reference = scenario.outputs and scenario.outputs.reference
    path = ("outputs", "reference")
    under_load = scenario.outputs.under_load if scenario.outputs else "off"
    is_compared = reference or (under_load != "off" and scenario.entrypoint == "serve")
    is_compared = is_compared or bool(scenario.pooling_api)
    if scenario.outputs and not is_compared and scenario.outputs.tolerance != Outputs().tolerance:
        yield ("outputs", "tolerance"), "outputs.tolerance needs a `reference`; add one"
    if reference == ONE_RANK and scenario.ranks == 1:
        yield path, "outputs.reference: this case has one rank itself; choose another reference"
    if reference and scenario.shutdown.when == "startup":
        yield path, "outputs.reference: a server that is stopped during startup has no outputs"
    if reference == EAGER and all(one.scenario.mode == "eager" for one in scenario.replicas):
        yield path, "outputs.reference: this case is eager itself; choose another reference"
    is_dummy = scenario.model.has_dummy_weights or scenario.flags.get("load-format") == "dummy"
    if reference and is_dummy:
        yield path, "outputs.reference: dummy weights make all outputs alike; use a real model"
    path = ("outputs", "under_load")
    if under_load == "fail" and is_dummy:
        yield path, "outputs.under_load: dummy weights make all outputs alike; use a real model"
    if under_load == "fail" and scenario.entrypoint != "serve":
        yield path, "outputs.under_load needs a server; remove it"
    if under_load == "fail" and scenario.shutdown.when == "startup":
        yield path, "outputs.under_load: a server that is stopped during startup gets no load"


def _accuracy(scenario: Scenario, folder: Path) -> Iterator[_Conflict]:
    """Refuses a score that cannot be had, or that cannot fail."""
    for index, load in enumerate(scenario.load):
        if load.figures and not any("{figures}" in word for word in load.command):
            cause = 'the command is not told where to write them; add "{figures}" to it'
            yield ("load", index, "figures"), f"load.figures: {cause}"
    if not (accuracy := scenario.accuracy):
        return
    reference, path = accuracy.reference, ("accuracy", "reference")
    if scenario.pooling_api:
        cause = "lm-eval cannot score a pooling model; let a load's `command` report `figures`"
        yield ("accuracy",), f"accuracy: {cause}"
    if accuracy.is_own_file and not os.path.isfile(folder / accuracy.task):
        yield ("accuracy", "task"), f"accuracy.task: there is no file {folder / accuracy.task}"
    if scenario.model.has_dummy_weights or scenario.flags.get("load-format") == "dummy":
        yield ("accuracy",), "accuracy: dummy weights score by chance; use a real model"
    if scenario.shutdown.when == "startup":
        yield ("accuracy",), "a server that is stopped during startup cannot be scored; remove it"
    if reference and reference != scenario.reference:
        cause = f"one launch serves it and outputs.reference; write {scenario.reference} in both"
        yield path, f"accuracy.reference: {cause}"
    if reference == ONE_RANK and scenario.ranks == 1:
        yield path, "accuracy.reference: this case has one rank itself; choose another reference"
    if reference == EAGER and all(one.scenario.mode == "eager" for one in scenario.replicas):
        yield path, "accuracy.reference: this case is eager itself; choose another reference"


def _env(scenario: Scenario) -> Iterator[_Conflict]:
    for name, value in scenario.env.items():
        if reason := flags.why_variable_is_reserved(name, value):
            yield ("env", name), f"env.{name} cannot be set to this: {reason}; remove it"
