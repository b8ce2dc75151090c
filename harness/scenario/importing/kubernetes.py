"""The containers of any Kubernetes object with a pod template, as a kubelet would start them."""

import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from harness.scenario.importing import containers
from harness.scenario.importing.commands import Commands
from harness.scenario.importing.containers import Container
from harness.scenario.importing.documents import as_text, at, listed, mapping, within
from harness.scenario.importing.launch import Gap, ImportedLaunch, Mount, count
from harness.scenario.importing.unknowns import secret, unknown, with_placeholders_marked

_REFERENCE = re.compile(r"\$\$(?=\()|\$\((?P<name>[A-Za-z_][\w.-]*)\)")
# As for envsubst. A kubelet fills in neither.
_LEFT_TO_A_TOOL = re.compile(
    r"\$\{(?P<name>\w+)(?::?[-=](?P<default>[^{}]*))?\}|\$(?P<bare>[A-Z_]\w+)"
)
_GPUS = re.compile(r"[\w.]+/gpu")
# What the kinds call the number of pods that make one server.
_GROUP_SIZES = ("size", "podGroupSize", "completions")
_OF_A_CONTAINER = ("name", "image", "command", "args", "env", "envFrom", "volumeMounts")


def objects_in(documents: Sequence[Any]) -> list[Any]:
    """Unpacks the lists that `kubectl get` prints."""
    is_list = [str(at(one, "kind")).endswith("List") for one in documents]
    parts = (
        listed(at(d, "items")) if is_it else [d]
        for d, is_it in zip(documents, is_list, strict=True)
    )
    return [one for part in parts for one in part]


def in_bytes(quantity: str) -> str:
    """Writes a quantity such as 2Gi as a scenario does."""
    return re.sub(r"(?<=[iKMGT])$", "B", quantity)


def title_of(document: Any) -> str:
    return " ".join(filter(None, (as_text(at(document, key)) for key in ("kind", "metadata.name"))))


def namespace_of(document: Any) -> str:
    return as_text(at(document, "metadata.namespace"))


class Pods:
    """Reads pod templates, with the ConfigMaps and Secrets of the same input."""

    def __init__(self, objects: Sequence[Any], commands: Commands) -> None:
        self._commands, self._inputs = commands, commands.inputs
        self._objects: dict[str, dict[str, dict[str, Any]]] = {}  # by title, then by namespace
        self.namespace = ""  # of the object that is being read
        for one in objects:
            if at(one, "kind") in ("ConfigMap", "Secret"):
                data = mapping(one.get("data")) | mapping(one.get("stringData"))
                self._objects.setdefault(title_of(one), {})[namespace_of(one)] = data

    def _data(self, title: str) -> dict[str, Any] | None:
        """Returns a ConfigMap or a Secret. An object without a namespace may be put in any."""
        found = self._objects.get(title, {})
        is_only_one = len(found) == 1 and not self.namespace
        return (
            next(iter(found.values())) if is_only_one else found.get(self.namespace, found.get(""))
        )

    def read_object(self, document: Any) -> None:
        self.namespace, launches = namespace_of(document), self._commands.launches
        first, ray_workers = len(launches), []
        for path, pod in within(document):
            if not isinstance(mapping(pod).get("containers"), list):
                continue
            # What holds a pod says how many there are, the nearest first.
            above = [at(document, ".".join(path[:n])) for n in reversed(range(len(path)))]
            launch = ImportedLaunch(f"the {title_of(document) or 'pod'}")
            for one in reversed(above):
                names = [at(one, "name"), at(one, "metadata.name")]
                names += mapping(at(one, "metadata.labels")).values() if one is above[0] else ()
                launch.names += map(as_text, names)
            launch.replicas = count(_nearest(above, "replicas")) or 1
            launch.is_worker = "workerGroupSpecs" in path or (
                "workerTemplate" in path and _nearest(above, "leaderTemplate") is not None
            )
            size = _nearest(above, *_GROUP_SIZES)
            if "headGroupSpec" in path:
                groups = listed(_nearest(above, "workerGroupSpecs"))
                size = 1 + sum(count(at(group, "replicas")) or 0 for group in groups)
            self.join_group(launch, size)
            found = len(launches)
            own = [self.container(mapping(one), pod, launch) for one in pod["containers"]]
            for container in own:
                self._commands.read_container(container)
            if launch.is_worker and not any(one.is_whole for one in launches[found:]):
                ray_workers += own[:1]
        for head, worker in product(launches[first:], ray_workers):
            head.note_further_node(worker.launch)

    def join_group(self, launch: ImportedLaunch, size: Any) -> None:
        """Makes a launch the leader of so many pods, or one of their workers."""
        if size is not None:
            text = self.filled(as_text(size))
            launch.nodes, index = count(text) or text, str(int(launch.is_worker))
            launch.variables |= {"LWS_GROUP_SIZE": text, "LWS_LEADER_ADDRESS": _of_pod("leader")}
            launch.variables |= dict.fromkeys(("LWS_WORKER_INDEX", "JOB_COMPLETION_INDEX"), index)

    def container(self, spec: dict[str, Any], pod: Any, around: ImportedLaunch) -> Container:
        launch = around.copy()
        launch.names.append(as_text(spec.get("name")))
        launch.image = self.filled(as_text(spec.get("image"))) or launch.image
        self.read_variables(spec.get("env"), launch, spec.get("envFrom"))
        self._read_volumes(spec, pod, launch)
        self._read_privileges(spec, pod, launch)
        resources = mapping(at(spec, "resources.requests")) | mapping(at(spec, "resources.limits"))
        launch.gpus_per_node = _gpus_in(resources) or launch.gpus_per_node
        launch.folder = as_text(spec.get("workingDir"))
        read = (*_OF_A_CONTAINER, "securityContext", "workingDir")
        others = (key for key in spec if key not in read)
        launch.left_out += [f"{key}: {containers.NO_SUCH_KEY}" for key in others]
        for one in listed(at(pod, "initContainers")):
            launch.left_out.append(f"{at(one, 'name')}: a scenario runs no other container")
        command, args = ([*map(as_text, listed(spec.get(key)))] for key in ("command", "args"))
        # In a script, $A is the shell's to expand.
        script = next(
            (n + 1 for n, w in enumerate(command + args) if re.fullmatch(r"-\w*c", w)), -1
        )
        words = [
            self.filled(word, launch, is_script=place == script)
            for place, word in enumerate(command + args)
        ]
        return Container(launch, words[: len(command)] or None, words[len(command) :])

    def filled(
        self, text: str, launch: ImportedLaunch | None = None, is_script: bool = False
    ) -> str:
        """Expands $(NAME), and marks what was to be filled in before the file is applied."""
        known = launch.variables | launch.env if launch else {}

        def expanded(found: re.Match[str]) -> str:
            if not (name := found["name"]):
                return "$"
            if (value := known.get(name, self._inputs.value(name))) is not None:
                return value
            return found[0] if is_script and not name.isupper() else unknown(name)

        def substituted(found: re.Match[str]) -> str:
            name = found["name"] or found["bare"]
            if (value := self._inputs.value(name)) is None and found["default"] is not None:
                self._inputs.defaulted[name], value = None, found["default"]
            return unknown(name) if value is None else value

        text = with_placeholders_marked(text)
        text = text if is_script else _LEFT_TO_A_TOOL.sub(substituted, text)
        return _REFERENCE.sub(expanded, text)[:1_000_000]

    def read_variables(self, entries: Any, launch: ImportedLaunch, sources: Any = None) -> None:
        """Reads `env`, as a list or as a mapping, after the whole objects in `envFrom`."""
        for source in listed(sources):
            self._read_source(mapping(source), launch)
        if isinstance(entries, dict):
            entries = [{"name": name, "value": value} for name, value in entries.items()]
        for entry in map(mapping, listed(entries)):
            name, origin = as_text(entry.get("name")), mapping(entry.get("valueFrom"))
            if "secretKeyRef" in origin:
                launch.env[name] = secret(name)
            elif reference := mapping(origin.get("configMapKeyRef")):
                data = self._data(f"ConfigMap {reference.get('name')}") or {}
                value = data.get(as_text(reference.get("key")), self._inputs.value(name))
                launch.env[name] = unknown(name) if value is None else as_text(value)
            elif origin:
                path = as_text(at(origin, "fieldRef.fieldPath") or "resources")
                launch.variables[name] = _field(path, launch)
                launch.left_out.append(f"{name}: it differs from pod to pod")
            else:
                launch.env[name] = self.filled(as_text(entry.get("value")), launch)

    def _read_source(self, source: dict[str, Any], launch: ImportedLaunch) -> None:
        is_secret, prefix = "secretRef" in source, as_text(source.get("prefix"))
        reference = mapping(source.get("secretRef" if is_secret else "configMapRef"))
        title = f"{'Secret' if is_secret else 'ConfigMap'} {reference.get('name')}"
        data = self._data(title)
        for key, value in (data or {}).items():
            launch.env[prefix + key] = secret(prefix + key) if is_secret else as_text(value)
        if data is None and is_secret:
            launch.left_out.append(f"{title}: it is not in the input; add what vLLM needs to `env`")
        elif data is None:
            launch.gaps.append(Gap(title, "its variables are not known; add it to the input"))

    def _read_volumes(self, spec: dict[str, Any], pod: Any, launch: ImportedLaunch) -> None:
        volumes = {as_text(at(one, "name")): mapping(one) for one in listed(at(pod, "volumes"))}
        for mount in map(mapping, listed(spec.get("volumeMounts"))):
            name, below = as_text(mount.get("name")), as_text(mount.get("subPath"))
            place = self.filled(as_text(mount.get("mountPath"))).rstrip("/")
            volume = volumes.get(name, {})
            if place == "/dev/shm" and (size := at(volume, "emptyDir.sizeLimit")):
                launch.keys["shm_size"] = in_bytes(self.filled(as_text(size)))
                continue
            source = f"the volume {name}"
            if path := self.filled(as_text(at(volume, "hostPath.path"))):
                source = f"{path.rstrip('/')}/{below}" if below else path
            containers.take_mount(launch, place, Mount(source, mount.get("readOnly") is True))
            launch.files |= dict(self._files_of(volume, place, below))

    def _files_of(self, volume: Any, place: str, below: str) -> Iterator[tuple[str, str]]:
        data = self._data(f"ConfigMap {at(volume, 'configMap.name')}") or {}
        items = map(mapping, listed(at(volume, "configMap.items")))
        paths = {as_text(one.get("key")): as_text(one.get("path")) for one in items}
        for key, path in (paths or {key: key for key in data}).items():
            if key in data and below in ("", path):
                yield place if below else f"{place}/{path}", as_text(data[key])

    def _read_privileges(self, spec: dict[str, Any], pod: Any, launch: ImportedLaunch) -> None:
        context = mapping(at(pod, "securityContext")) | mapping(spec.get("securityContext"))
        for name in listed(at(context.pop("capabilities", None), "add")):
            containers.take_option(launch, "--cap-add", as_text(name), self._inputs)
        ids = [context.pop(key, None) for key in ("runAsUser", "runAsGroup")]
        if ids[0] is not None:
            launch.container["user"] = ":".join(as_text(one) for one in ids if one is not None)
        if at(pod, "hostIPC") is True:
            launch.container["ipc"] = "host"
        launch.left_out += [f"securityContext.{key}: {containers.NO_SUCH_KEY}" for key in context]


def _nearest(holders: list[Any], *keys: str) -> Any:
    return next((one[key] for one in map(mapping, holders) for key in keys if key in one), None)


def _gpus_in(resources: Any) -> int | None:
    named = mapping(resources).items()
    return next((count(n) for key, n in named if key == "gpu" or _GPUS.fullmatch(key)), None)


def _field(path: str, launch: ImportedLaunch) -> str:
    """Returns a field of the group's first pod, or of a worker."""
    if re.search(r"(?:worker|pod|completion)-index", path):
        return str(int(launch.is_worker))
    return launch.variables.get("LWS_GROUP_SIZE", "") if "io/size" in path else _of_pod(path)


def _of_pod(what: str) -> str:
    return unknown(f"the:{what} of the pod")
