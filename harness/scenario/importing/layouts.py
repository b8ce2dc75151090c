"""Files that give a server's settings by name. layouts.yaml says where each tool has them."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from harness.scenario.importing import containers
from harness.scenario.importing.arguments import flags_by_name, is_known
from harness.scenario.importing.commands import Commands, without_own_flags
from harness.scenario.importing.documents import all_at, as_text, at, documents_in, listed, mapping
from harness.scenario.importing.kubernetes import Pods, in_bytes, namespace_of, title_of
from harness.scenario.importing.launch import Gap, ImportedLaunch, count
from harness.scenario.importing.unknowns import UNKNOWN, secret
from harness.scenario.values import with_texts

Paths = Sequence[str]
_DP, _LOCAL_DP = "data-parallel-size", "data-parallel-size-local"
_OWN_VALUE = re.compile(r'((?<=//)")?\{\{-? *\.Values\.([\w.]+) *-?\}\}(?(1)")')
# What may stand in a list of containers beside vLLM's.
_SIDECAR = re.compile(r"(?i)proxy|sidecar|router|exporter|tokenizer")


@dataclass(frozen=True)
class Layout:
    """Where one tool's files have a server's settings. Of several paths, the first found counts."""

    name: str
    servers: Paths  # all of these
    kind: str = ""  # that of a Kubernetes object; or else it is told by having one of `has`
    has: Paths = ()
    matching: str = ""  # a pattern that the server's settings must contain
    matching_document: str = ""
    needs: str = ""  # a key that a server must have
    unless: dict[str, Any] = field(default_factory=dict)  # values that turn a server off
    model: Paths = ()
    model_at: str = ""  # the folder that the tool fetches the model to
    image: Paths = ()
    tag: Paths = ()
    container: Paths = ()  # as in a pod. If it has a command, that replaces the flags
    is_container_idle: bool = False  # it only gives the image and the variables
    inherits: dict[str, Any] = field(default_factory=dict)  # an object with the container's start
    pod: dict[str, Paths] = field(default_factory=dict)
    command: Paths = ()
    script: Paths = ()
    is_command_needed: bool = False  # without one that starts vLLM, it is no server
    settings: Paths = ()  # all of these mappings of flags
    flags: dict[str, Paths] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)  # for a script, each a size's flag
    words: Paths = ()  # all of these further arguments
    words_in_variable: str = ""
    program: str = ""  # what takes any flags that vLLM does not have
    env: Paths = ()  # all of these
    secrets: dict[str, Paths] = field(default_factory=dict)
    secret_objects: Paths = ()
    mounts: Paths = ()  # as in a pod
    binds: Paths = ()  # as for Docker
    shm_size: Paths = ()
    nodes: Paths = ()  # of each replica
    all_nodes: Paths = ()  # of all replicas together
    fills_nodes: Paths = ()  # with one of these, it takes as many nodes as its ranks need
    gpus_per_node: Paths = ()
    replicas: Paths = ()
    role: Paths = ()  # all of these may name it
    can_transfer: bool = False
    derived: Paths = ()  # the tool makes flags or variables of these in ways that are not known
    is_whole: bool = True
    assumed: str = ""

    def describes(self, document: Any) -> bool:
        if self.kind:
            return bool(at(document, "kind") == self.kind)
        is_alike = any(at(document, path) is not None for path in self.has)
        return is_alike and bool(re.search(self.matching_document, json.dumps(document)))


@cache
def layouts() -> list[Layout]:
    (entries,) = documents_in(Path(__file__).with_suffix(".yaml").read_text("utf-8"))
    return [Layout(**entry) for entry in entries]


def read_layouts(document: Any, objects: Sequence[Any], commands: Commands) -> bool:
    """Reads a document's servers, and returns False if it has none in a known layout."""
    found = len(commands.launches)
    for layout in (one for one in layouts() if one.describes(document)):
        document = _with_own_values(document)
        for path in layout.servers:
            for key, own in all_at(document, path):
                server = _Server(layout, document, key, mapping(own), commands)
                if server.is_wanted:
                    server.read(Pods(objects, commands), objects)
        if len(commands.launches) > found:
            return True
    return False


def _with_own_values(values: Any) -> Any:
    """Fills in where a chart's values refer to each other, as `{{ .Values.model.name }}`."""

    def value(found: re.Match[str]) -> str:
        given = at(values, found[2])
        return found[0] if isinstance(given, dict | list | None) else as_text(given)[:1000]

    return with_texts(values, lambda text: _OWN_VALUE.sub(value, text))


class _Server:
    """One server of a document. It notes which keys it has read, so that the rest can be listed."""

    def __init__(
        self, layout: Layout, document: Any, key: str, own: dict[str, Any], commands: Commands
    ) -> None:
        self._layout, self._document, self._key, self._own = layout, document, key, own
        self._commands = commands
        self._read: set[str] = set()

    @property
    def is_wanted(self) -> bool:
        layout, own = self._layout, self._own
        is_off = any(key in own and own[key] == value for key, value in layout.unless.items())
        is_alike = re.search(layout.matching, json.dumps(own)) and layout.needs in ("", *own)
        return bool(own and is_alike and not is_off)

    def _all(self, paths: Paths) -> Iterator[Any]:
        for path in paths:
            if path == "{key}":
                yield self._key
                continue
            path = path.replace("{key}", self._key)
            self._read.add(path)
            start = self._document if path.startswith("/") else self._own
            yield from (value for _, value in all_at(start, path.removeprefix("/")) if value != "")

    def _first(self, paths: Paths) -> Any:
        return next(iter([*self._all(paths)]), None)

    def read(self, pods: Pods, objects: Sequence[Any]) -> None:
        layout, commands = self._layout, self._commands
        pods.namespace = namespace_of(self._document)
        named = {name: self._first(paths) for name, paths in layout.flags.items()}
        flags, launch = with_texts(flags_by_name(named), pods.filled), self._launch(pods)
        self._read_group(launch, flags, pods)
        pod = {key: self._first(paths) for key, paths in layout.pod.items()}
        container = pods.container(self._container_spec(objects), pod, launch)
        if layout.is_container_idle:
            container.entrypoint, container.command = None, []
        launch, script = container.launch, as_text(self._first(layout.script))
        container.command += self._words(pods, launch)
        settings, model = [*self._all(layout.settings)], pods.filled(self._model())
        self._note_the_rest(launch, settings)

        found = len(commands.launches)
        if script:
            launch.is_closed = bool(launch.image)
            commands.read_script(pods.filled(script, launch, is_script=True), launch, [])
        elif container.entrypoint or (layout.is_command_needed and container.command):
            commands.read_container(container)
        if len(commands.launches) == found and not layout.is_command_needed:
            for one in settings:
                flags |= self._flags_of(with_texts(one, pods.filled), launch)
            launch.flags = flags
            if has_own_command := script or container.entrypoint:
                launch.is_whole = False
                launch.gaps.append(Gap("its command", "no start of vLLM can be found in it"))
            commands.add(launch, [] if has_own_command else container.command)
        for one in commands.launches[found:]:
            if layout.program:
                without_own_flags(one, layout.program)
            given = as_text(one.flags.get("model"))
            is_fetched = layout.model_at and given.startswith(layout.model_at)
            if model and (not given or UNKNOWN in given or is_fetched):
                pinned = re.fullmatch(r"([\w.-]+/[\w.-]+):([\w.-]+)", model)  # as after hf://
                one.flags |= (
                    {"model": pinned[1], "revision": pinned[2]} if pinned else {"model": model}
                )

    def _launch(self, pods: Pods) -> ImportedLaunch:
        """Starts a launch with what the layout has outside of any container."""
        layout = self._layout
        label = as_text(self._own.get("name") or self._own.get("test_name") or self._key)
        title = f"the {title_of(self._document)}" if at(self._document, "kind") else layout.name
        is_named = label and not label.isdigit() and label not in ("spec", "vllm")
        launch = ImportedLaunch(f"{label} in {title}" if is_named else title)
        launch.assumed += [layout.assumed] if layout.assumed else []
        launch.is_whole, launch.can_transfer = layout.is_whole, layout.can_transfer
        if image := self._first(layout.image):
            tag = self._first(layout.tag)
            launch.image = pods.filled(as_text(image) + (f":{as_text(tag)}" if tag else ""))
        for entries in self._all(layout.env):
            pods.read_variables(entries, launch)
        for name, paths in layout.secrets.items():
            launch.env |= {name: secret(name)} if self._first(paths) else {}
        for bind in listed(self._first(layout.binds)):
            containers.add_mount(launch, as_text(bind), self._commands.inputs, is_bind=True)
        if size := self._first(layout.shm_size):
            launch.keys["shm_size"] = in_bytes(as_text(size))
        return launch

    def _read_group(self, launch: ImportedLaunch, flags: dict[str, Any], pods: Pods) -> None:
        layout = self._layout
        launch.names = [*map(as_text, reversed([*self._all(layout.role)]))]
        launch.replicas = count(self._first(layout.replicas)) or 1
        launch.fills_nodes = self._first(layout.fills_nodes) is not None
        launch.gpus_per_node = count(self._first(layout.gpus_per_node))
        nodes, local = self._first(layout.nodes), count(flags.get(_LOCAL_DP))
        if in_all := count(self._first(layout.all_nodes)):
            nodes = max(1, in_all // launch.replicas)
        if local and count(flags.get(_DP)):
            nodes = nodes or max(1, int(flags[_DP]) // local)
        elif local and layout.variables:
            flags[_DP] = local * (count(nodes) or 1)
        elif layout.variables and (engines := count(flags.get(_DP))):
            flags[_LOCAL_DP] = max(1, engines // (count(nodes) or 1))
        pods.join_group(launch, nodes)
        launch.variables |= {
            name: as_text(flags.get(flag, 1)) for name, flag in layout.variables.items()
        }

    def _container_spec(self, objects: Sequence[Any]) -> dict[str, Any]:
        layout = self._layout
        specs = [*map(mapping, self._all(layout.container))]
        spec = dict(next((one for one in specs if not _SIDECAR.search(str(one.get("name")))), {}))
        if name := layout.inherits and self._first([layout.inherits["name"]]):
            titles = [f"{kind} {name}" for kind in layout.inherits["kinds"]]
            for base in (
                at(one, "spec.containers.0") for one in objects if title_of(one) in titles
            ):
                joined = {k: [*listed(at(base, k)), *listed(spec.get(k))] for k in ("args", "env")}
                spec = mapping(base) | spec | joined
        if command := self._first(layout.command):
            spec["command"] = command
        mounts = [mapping(one) for one in listed(self._first(layout.mounts))]
        mounts = [{"mountPath": one.get("mountPoint")} | one for one in mounts]
        sources = [{"secretRef": {"name": name}} for name in self._all(layout.secret_objects)]
        for key, more in (("volumeMounts", mounts), ("envFrom", sources)):
            spec[key] = [*listed(spec.get(key)), *more]
        return spec

    def _words(self, pods: Pods, launch: ImportedLaunch) -> Iterator[str]:
        if text := launch.env.pop(self._layout.words_in_variable, ""):
            launch.variables[self._layout.words_in_variable] = text
        for value in (*self._all(self._layout.words), text):
            words = _split(value) if isinstance(value, str) else map(as_text, listed(value))
            yield from (pods.filled(word, launch) for word in words)

    def _model(self) -> str:
        """Returns the first of the model's names that needs none of the cluster's storage."""
        names = [as_text(one) for one in self._all(self._layout.model) if not isinstance(one, dict)]
        for name in names:
            if found := re.fullmatch(r"hf:(?://)?(.*)|pvc\+hf://.*/([^/]+/[^/]+)", name):
                return found[1] or found[2]
            if "://" not in name and (name is names[0] or "/" in name):
                return name
        return "".join(names[:1])

    def _flags_of(self, settings: Any, launch: ImportedLaunch) -> dict[str, Any]:
        """Returns a mapping's flags. Its other keys are the tool's, unless all are passed on."""
        taken = {
            path.rpartition(".")[2] for path in self._read if path not in self._layout.settings
        }
        flags = flags_by_name({k: v for k, v in mapping(settings).items() if k not in taken})
        if self._layout.program:
            return flags
        for name in [name for name in flags if not is_known(name)]:
            del flags[name]
            launch.left_out.append(f"{name}: no release of vLLM has such a flag")
        return flags

    def _note_the_rest(self, launch: ImportedLaunch, settings: list[Any]) -> None:
        for path in self._layout.derived:
            if self._first([path]) not in (None, False, 0, "0", [], {}):
                cause = "the flags that it adds are not known; give the pods that it makes"
                launch.gaps.append(Gap(path.removeprefix("/"), cause))
        read = {path.removeprefix("/spec.").partition(".")[0] for path in self._read}
        read |= {path.rpartition(".")[2] for path in self._layout.servers}
        if self._own not in settings:
            others = (key for key in self._own if key not in read)
            launch.left_out += [f"{key}: {containers.NO_SUCH_KEY}" for key in others]


def _split(text: str) -> list[str]:
    """Splits arguments at white space and unquotes them, but leaves bare JSON as it is."""
    words = re.findall(r"""(?:'[^']*'|"(?:[^"\\]|\\.)*+"|\\.|\S)+""", text, re.DOTALL)
    parts: list[str] = []
    for word in (one for one in words if one.strip() != "\\"):
        try:
            parts += [word] if re.match(r"(?:[\w.-]+=)?[{\[]", word) else shlex.split(word)
        except ValueError:
            parts.append(word)
    return parts
