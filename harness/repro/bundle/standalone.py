"""The files that reproduce a recording without the harness: a script, and what it reads."""

import inspect
import pprint
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

from harness.analysis.checks.steps import CHANGED_OUTPUTS
from harness.analysis.checks.under_load import pattern_with_wrong_outputs
from harness.analysis.reports.failures import summary
from harness.backends.agent.supervisor.loopback import LOOPBACK
from harness.core import logprobs, probe_comparison
from harness.core.compat.flags import render_flags
from harness.core.compat.versions import Feature, has
from harness.core.kinds import Kind
from harness.core.pooling import PATHS
from harness.core.recording.format import EventKind, NodeFields, RequestLabels
from harness.core.recording.reader import Recording
from harness.core.recording.redaction import PLACEHOLDER
from harness.core.recording.secrets import MASK
from harness.core.verdict import Check, Failure, Status
from harness.repro.replay.source import Replay
from harness.run import commands, offline_job, ray_layout
from harness.run.load import patterns
from harness.run.load.control import call_for
from harness.run.load.probes import Probe, Probes
from harness.run.requirements import can_pin_engine
from harness.scenario.requests import Batch, Request
from harness.scenario.sections import Container
from harness.scenario.steps import ServerState, Step
from harness.targets.models import common_topology, context_for
from harness.targets.tiny_models import tiny_files

SCRIPT = "reproduce.py"
_TEMPLATE = Path(__file__).with_name("reproduce_script.py")
_BLANK = "CASE: dict[str, Any] = {}"
_TINY_FOLDER, _ANY_KEY = "./model", "any-key"
_ADDRESSES = ("--master-addr", "--data-parallel-address")
_OF_THAT_MACHINE = ("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN", "PATH", "HOME", "USER", "VLLM_HOST_IP")
_SPARE_ROUNDS = 6
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+|\[masked\]")


class StepsBatch(NamedTuple):
    """Steps among the batches. The script takes them once any earlier ones are over."""

    steps: list[Step]
    held: list[Request]  # sent while the server is paused or asleep
    is_during: bool = False  # the batches that follow


@dataclass(frozen=True)
class Standalone:
    """Turns a recording into the inputs of a bundle's reproduce.py, which needs only vLLM."""

    replay: Replay
    recording: Recording
    own_files: dict[str, str]  # each one's name in the bundle, by its name in the scenario

    def case(self) -> dict[str, Any]:
        """Returns the value of `CASE` in the script."""
        nodes = map(self._with_ray, count(), self.replay.manifest["nodes"])
        return self._without_nodes() | {"nodes": [*nodes]}

    def _without_nodes(self) -> dict[str, Any]:
        scenario = self.replay.case.scenario
        timeouts, cause = scenario.timeouts, self.replay.root_cause
        waits = [event.fields["seconds"] for event in self.recording.all(EventKind.PATTERN_DONE)]
        waits += [event.fields["seconds"] for event in self.recording.all(EventKind.STEP)]
        return {
            "reported": cause and summary(cause),
            "error": [],
            "phase": cause and cause.phase if scenario.entrypoint == "serve" else None,
            "model": self._model(),
            "api_key": _ANY_KEY,
            "tolerance": scenario.outputs_for_steps.tolerance if self._compares_probes else None,
            "stop": self._stop() if scenario.entrypoint == "serve" else None,
            "timeouts": {
                "startup": timeouts.startup,
                "request": round(timeouts.stall + 2 * max(waits, default=0)),
                "shutdown": timeouts.shutdown,
            },
        }

    def data(self) -> dict[str, Any]:
        """Returns the JSON files that the script reads, by name."""
        case, files = self.replay.case, dict[str, Any]()
        scenario, node = case.scenario, self.replay.manifest["nodes"][0]
        if scenario.model.is_tiny:
            tiny = tiny_files(scenario.model.name, common_topology(scenario), context_for(case))
            files = {f"model/{name}": content for name, content in tiny.items()}
        if scenario.entrypoint == "offline":
            model, flags = self._model(), self._flags(node["flags"])
            files["job.json"] = offline_job.job_of(case, model, flags, "", node["envs"])
        elif scenario.entrypoint == "serve":
            files["requests.json"] = [
                self._steps(one) if isinstance(one, StepsBatch) else self._batch(one)
                for one in self._batches()
            ]
        return files

    def programs(self) -> dict[str, str]:
        """Returns the Python files that the script starts, by name."""
        if self._compares_probes:
            files = (Path(inspect.getfile(module)) for module in (logprobs, probe_comparison))
            return {file.name: _without_package(file.read_text()) for file in files}
        is_offline = self.replay.case.scenario.entrypoint == "offline"
        return {"offline.py": commands.DRIVER.read_text()} if is_offline else {}

    def gaps(self) -> Iterator[str]:
        """Yields what the harness did and the script does not."""
        scenario = self.replay.case.scenario
        left_out = {
            "run the load's own command": any(load.command for load in scenario.load),
            f"kill or freeze a {'server' if scenario.roles else 'rank'}": scenario.fault,
            "evict prompts and repeat them": scenario.checks_offloading,
            "stop the server under load or during startup": scenario.shutdown.when != "idle",
            "start the server a second time": scenario.shutdown.restart,
            "check that each step took effect": scenario.steps,
            "check outputs": not self._compares_probes
            and (scenario.outputs or any(load.mix for load in scenario.load)),
            "check speed": any(
                load.limits.needs_requests or load.limits.throughput for load in scenario.load
            ),
            "look for leaks under load": any(
                cause.kind is Kind.RESOURCE_LEAK and cause.phase == "serving"
                for cause in self.replay.verdict.causes
            ),
            "run lm-eval": scenario.accuracy,
            _container_gap(scenario.container): self.replay.manifest["target"].get("image_name"),
            "look for what outlives the server": self.replay.verdict.checks[Check.SHUTDOWN]
            is Status.FAILED,
        }
        yield from filter(left_out.get, left_out)

    @property
    def _compares_probes(self) -> bool:
        return self._is_wrong_under_load or self._is_wrong_after_steps

    @property
    def _is_wrong_after_steps(self) -> bool:
        cause = self.replay.root_cause
        return bool(cause and cause.kind is Kind.WRONG_OUTPUT and CHANGED_OUTPUTS in cause.message)

    @cached_property
    def _is_wrong_under_load(self) -> bool:
        """Whether probes showed the reported failure, within a pattern that the script can send."""
        cause, loads = self.replay.root_cause, self.replay.case.scenario.load
        if not (cause and cause.kind is Kind.WRONG_OUTPUT and "under load" in cause.message):
            return False
        probes = (r for r in self.recording.all(EventKind.REQUEST) if r.fields["stage"] == "probe")
        with_nan = next((r.fields["pattern"] for r in probes if logprobs.has_nan(r)), None)
        found = {pattern_with_wrong_outputs(self.recording), with_nan}
        return any(index in found and not load.command for index, load in enumerate(loads))

    def _model(self) -> str:
        is_tiny = self.replay.case.scenario.model.is_tiny
        return _TINY_FOLDER if is_tiny else str(self.replay.manifest["model"]["name"])

    def _with_ray(self, index: int, node: NodeFields) -> dict[str, Any]:
        """Returns a node with its `ray start`, if it had one, on loopback and free ports."""
        plain = self._node(node)
        if not (ray := node.get("ray")):
            return plain
        head, own = ray_layout.on_loopback(0), ray_layout.on_loopback(index)
        fixed = {
            "--address": f"{head}:{{gcs_port}}",
            "--port": "{gcs_port}",
            "--ray-client-server-port": "{client_port}",
            "--node-ip-address": own,
            "--temp-dir": f"{{temp}}/{index}",
        }
        return {
            "command": _with_values(plain["command"], {"--data-parallel-address": head}),
            "env": plain["env"] | {"VLLM_HOST_IP": own, "RAY_ADDRESS": fixed["--address"]},
            "ray": ray | {"command": ["{python}", *_with_values(ray["command"][1:], fixed)]},
        }

    def _node(self, node: NodeFields) -> dict[str, Any]:
        """Returns a node's command and environment, without what belonged to the machine."""
        scenario, manifest = self.replay.case.scenario, self.replay.manifest
        words, folder = node["command"], manifest["model"]["folder"]
        env = {
            name: value.replace(folder, "{model}")
            for name, value in node["env"].items()
            if name not in _OF_THAT_MACHINE and "<scratch>" not in value and MASK not in value
        }
        env |= {name: "lo" for name in env if name.endswith("_SOCKET_IFNAME")}
        env |= {"VLLM_HOST_IP": LOOPBACK}
        env |= {"VLLM_API_KEY": _ANY_KEY} if "VLLM_API_KEY" in node["env"] else {}
        if manifest["gpus"] and len(manifest["nodes"]) == 1:
            env.pop("CUDA_VISIBLE_DEVICES", None)
        if not words:
            return {"command": [], "env": env}
        if scenario.script:
            own = [self.own_files.get(w, w.replace(folder, "{model}")) for w in words[2:]]
            return {"command": ["{python}", self.own_files[scenario.script[0]], *own], "env": env}
        if scenario.entrypoint == "offline":
            return {"command": ["{python}", "offline.py"], "env": env | {"HARNESS_JOB": "job.json"}}
        start = next(place for place, word in enumerate(words) if folder in word) + 1
        return {"command": ["{vllm}", "serve", "{model}", *self._flags(words[start:])], "env": env}

    def _flags(self, words: list[str]) -> list[str]:
        model, kept, flag = self.replay.manifest["model"], [], ""
        fixed = {"--api-key": _ANY_KEY, **dict.fromkeys(_ADDRESSES, LOOPBACK)}
        for word in words:
            for companion, path in model.get("companions", {}).items():
                word = word.replace(path, companion.rpartition(" ")[2])
            is_flag = word.startswith("--")
            flag = word if is_flag else flag
            word = self._port_word(word) if flag == "--port" and not is_flag else word
            if flag != "--hf-token":
                kept.append(word if is_flag else fixed.get(flag, word))
        layers = model.get("layers")
        more = {
            "revision": model.get("revision"),
            "hf-overrides.num_hidden_layers": layers and layers[0],
        }
        return kept + render_flags({name: value for name, value in more.items() if value})

    def _port_word(self, recorded: str) -> str:
        return "{port}"

    def _stop(self) -> dict[str, str]:
        sent, asked = self.recording.first(EventKind.SIGNAL), self.replay.case.scenario.shutdown
        return {
            "signal": sent.fields["signal"] if sent else asked.signal or "SIGTERM",
            "to": asked.to,
        }

    def _batches(self) -> Iterator[Batch | StepsBatch]:
        """Generates the recorded run's requests again."""
        case, version = self.replay.case, self.replay.manifest["target"]["version"]
        case = replace(case, scenario=case.scenario.for_clients)
        scenario, answered = case.scenario, self.recording.all(EventKind.REQUEST)
        can_pin = can_pin_engine(scenario, version)
        pins = patterns.engines_to_pin(scenario.parallel.dp, can_pin)
        yield Batch([patterns.probe(scenario.load, pin) for pin in pins])
        asked = scenario.flags.get("max-model-len")
        context = asked if type(asked) is int else context_for(case)
        probes = None
        if self._is_wrong_after_steps:
            yield from self._probes_alone(pins, context, {"stage": "idle", "round": 0})
        elif scenario.outputs and any(event.fields["stage"] == "idle" for event in answered):
            probes = Probes(scenario.outputs, pins, context, has(version, Feature.CACHE_SALT))
            yield from (batch for pin in dict.fromkeys(pins) for batch in probes.when_idle(pin))
        sent = Counter((event.fields["stage"], event.fields.get("pattern")) for event in answered)
        rounds = Counter(event.fields["pattern"] for event in self.recording.all(EventKind.PROBED))
        again: list[Iterator[Batch]] = []
        # A crash cuts a round short, and a shrunk load only just fills the batch that it needs.
        spare = _SPARE_ROUNDS if self._is_wrong_under_load else 1
        if scenario.pooling_api:  # an encoder's context can be far shorter than a tiny model's
            used = [event.fields.get("prompt_ids", 0) for event in answered]
            context = max(used, default=0) or context
        for index, load in enumerate(scenario.load):
            own = patterns.context_of(case, index, can_pin, context)
            most = sent["load", index] + load.concurrency
            held = [patterns.probe(scenario.load, pin) for pin in pins]
            for steps in _until_served_again(load.before):
                yield StepsBatch(steps, held)
                yield from self._probes_after_steps(pins, context, index)
            yield from [StepsBatch(load.during, held, is_during=True)] if load.during else []
            yield from _bounded(patterns.batches(load, own), most)
            if load.during:
                yield StepsBatch([], [])
                yield from self._probes_after_steps(pins, context, index)
            if probes and not load.command:
                numbers = range(rounds[index] + spare)
                mixed = (probes.mixed_into(load, own, index, number) for number in numbers)
                most = sent["rerun", index] + sent["probe", index] + load.concurrency
                again += [_bounded(batches, most) for batches in mixed]
        yield from chain(*again)

    def _probes_after_steps(
        self, pins: list[int | None], context: int, pattern: int
    ) -> Iterator[Batch]:
        # The script counts a difference once it has repeated.
        for number in range(2) if self._is_wrong_after_steps else ():
            labels: RequestLabels = {"stage": "probe", "pattern": pattern, "round": number}
            yield from self._probes_alone(pins, context, labels)

    def _probes_alone(
        self, pins: list[int | None], context: int, labels: RequestLabels
    ) -> Iterator[Batch]:
        probes = Probes(self.replay.case.scenario.outputs_for_steps, pins, context, can_salt=True)
        salt = f"steps-{next(self._salts)}"
        return (Batch(probes.alone(pin, salt, labels), concurrency=1) for pin in pins)

    @cached_property
    def _salts(self) -> Iterator[int]:
        return count()

    def _steps(self, own: StepsBatch) -> dict[str, Any]:
        calls, state, held = [], ServerState(), self._batch(Batch(own.held))["requests"]
        for step in own.steps:
            path, params, body = call_for(step, {})
            state = state.after(step)
            call = {"path": f"{path}?{urlencode(params)}" if params else path, "body": body}
            calls.append(call | {"held": held * step.stops_generation, "serves": state.is_serving})
        return {"steps": calls, "during": own.is_during}

    def _batch(self, batch: Batch) -> dict[str, Any]:
        words = self.replay.manifest["nodes"][0]["command"]
        served = words[words.index("--served-model-name") + 1]

        def request(one: Request) -> dict[str, Any]:
            body = one.body | {"model": one.model or served, "stream": one.stream}
            when: dict[str, Any] = {
                "engine": one.engine,
                "at": one.at or None,
                "hang_up_after": one.hang_up_after,
            }
            when |= {"probe": one.labels} if isinstance(one, Probe) else {}
            if one.pooling_api:
                del body["stream"]
                return {"body": body, "path": PATHS[one.pooling_api], "at": one.at}
            return {"body": body} | {key: value for key, value in when.items() if value is not None}

        return {"concurrency": batch.concurrency, "requests": [*map(request, batch.requests)]}


def _container_gap(container: Container) -> str:
    """Names the flags of `docker run` without which the script may not show the failure."""
    flags = [f"--device={device}" for device in container.devices]
    flags += [f"--cap-add={name}" for name in container.capabilities]
    flags += [f"--ulimit={name}={limit}" for name, limit in container.ulimits.items()]
    return f"set up a container with {shlex.join(flags)}" if flags else "set up a container"


def _until_served_again(steps: list[Step]) -> Iterator[list[Step]]:
    state, start = ServerState(), 0
    for end, step in enumerate(steps, 1):
        if (state := state.after(step)).is_serving:
            yield steps[start:end]
            start = end


def _with_values(words: list[str], by_flag: dict[str, str]) -> list[str]:
    return [by_flag.get(flag, word) for flag, word in pairwise(["", *words])]


def _bounded(batches: Iterable[Batch], most: int) -> Iterator[Batch]:
    """Gives an end to the batches that only a time would end."""
    for batch in batches:
        yield Batch(islice(batch.requests, most if batch.duration else None), batch.concurrency)


def _without_package(source: str) -> str:
    """Makes a file import its neighbours in the bundle."""
    return re.sub(r"from harness\.core\.(?=logprobs|probe_comparison)", "from ", source)


def error_patterns(cause: Failure) -> list[str]:
    """Returns patterns for the error's message, with any numbers, and for its function.

    Only those that match the recorded excerpt are returned.
    """
    start = next(iter(cause.message.splitlines()), "")[:200].removesuffix("…")
    start = PLACEHOLDER.split(start)[0].strip()
    words = r"\S+".join(map(re.escape, _NUMBER.split(start))).replace("\\ ", " ")
    candidates = [words]
    if cause.function:
        candidates.append(rf" in {re.escape(cause.function)}\b")
    found = [one for one in candidates if any(re.search(one, line) for _, line in cause.excerpt)]
    return found if words in found and re.search("[A-Za-z]{4}", start) else []


def script_for(case: dict[str, Any]) -> str:
    """Returns the text of reproduce.py with `case` filled in."""
    literal = pprint.pformat(case, width=100, compact=True, sort_dicts=False)
    return _without_package(_TEMPLATE.read_text()).replace(
        _BLANK, _BLANK.removesuffix("{}") + literal
    )
