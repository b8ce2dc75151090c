"""The services of a compose file, as `docker compose` would start them."""

import copy
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from harness.core.errors import UsageError
from harness.scenario.importing import containers
from harness.scenario.importing.commands import STARTS_VLLM, Commands
from harness.scenario.importing.documents import Tagged, as_text, at, listed, mapping, mapping_in
from harness.scenario.importing.inputs import Inputs
from harness.scenario.importing.launch import Gap, ImportedLaunch, Mount, count
from harness.scenario.importing.unknowns import unknown, variable_of
from harness.scenario.values import with_texts

_REFERENCE = re.compile(
    r"\$(?:\$|(?P<bare>[A-Za-z_]\w*)|\{(?P<name>\w+)(?P<sign>:?[-+?])?)", re.ASCII
)
_DEFAULT_NAME = re.compile(r"(?:docker-)?compose\.ya?ml")
_OVERRIDES = [f"{a}compose.override.{b}" for a in ("", "docker-") for b in ("yml", "yaml")]
_AS_OPTIONS = {
    "shm_size": "--shm-size",
    "ipc": "--ipc",
    "user": "--user",
    "cap_add": "--cap-add",
    "devices": "--device",
}
_READ = (
    "image",
    "entrypoint",
    "command",
    "environment",
    "env_file",
    "volumes",
    "ulimits",
    "configs",
    "working_dir",
)
_REPLACED_WHOLE = ("command", "entrypoint")
_MOST_BASES = 10


def is_compose(document: Any) -> bool:
    services = mapping(at(document, "services")).values()
    return any(mapping(one).keys() & {"image", "build", "extends", "command"} for one in services)


def read_compose(document: dict[str, Any], file_name: str, commands: Commands) -> None:
    inputs, variables = commands.inputs, dict[str, str]()
    for name, (value, is_literal) in (inputs.variables_of(".env") or {}).items():
        variables[name] = (value or "") if is_literal else _filled(value or "", variables, inputs)
    services: dict[str, dict[str, Any]] = {}
    layers = _layers(document, file_name, variables.get("COMPOSE_FILE", ""), inputs)
    for layer in layers:
        for name, one in mapping(layer.get("services")).items():
            services[name] = _extended(one, layer, inputs, onto=services.get(name, {}))
    included = [gap for layer in layers for gap in _included(layer, inputs)]
    # A service with profiles starts only when it is asked for.
    for name in sorted(services, key=lambda name: bool(services[name].get("profiles"))):
        defaulted, found = dict(inputs.defaulted), len(commands.launches)
        service = with_texts(services[name], lambda text: _filled(text, variables, inputs))
        launch = ImportedLaunch(f"the service {name}", names=[name], gaps=[*included])
        _read_variables(service, launch, variables, inputs)
        _read_files(service, document, launch, inputs)
        _read_options(service, launch, inputs)
        launch.folder = as_text(service.get("working_dir"))
        words = {key: _words(service.get(key), f"{name}'s {key}") for key in _REPLACED_WHOLE}
        commands.read_container(
            containers.Container(launch, words["entrypoint"], words["command"] or [])
        )
        if len(commands.launches) == found:
            inputs.defaulted = defaulted


def _layers(
    document: dict[str, Any], file_name: str, chosen: str, inputs: Inputs
) -> list[dict[str, Any]]:
    """Returns the files that compose merges unasked, in order. `chosen` is COMPOSE_FILE."""
    names = [os.path.normpath(one) for one in re.split("[:;]", chosen)]
    if file_name not in names:
        overrides = _OVERRIDES if _DEFAULT_NAME.fullmatch(file_name) else []
        names = [file_name, *[one for one in overrides if inputs.text_of(one) is not None][:1]]
    layers = []
    for name in names[: 10 * _MOST_BASES]:
        text = None if name == file_name else inputs.text_of(name)
        layer = document if name == file_name else mapping_in(text or "")
        if layer is None and (text is None or re.search(r"(?m)^[ \t]*[^#\s-]", text)):
            raise UsageError(f"compose merges {name} in, but it is not there or is not valid YAML")
        layers.append(layer or {})
    return layers


def _included(document: dict[str, Any], inputs: Inputs) -> Iterator[Gap]:
    for entry in listed(document.get("include")):
        for file in map(as_text, listed(entry.get("path") if isinstance(entry, dict) else entry)):
            text = inputs.text_of(file)
            if text is None or STARTS_VLLM.search(text) or re.search("image:.*vllm", text):
                cause = "it is included, and may start vLLM; give what `docker compose config` says"
                yield Gap(file, cause)


def _filled(text: str, variables: Mapping[str, str], inputs: Inputs) -> str:
    """Interpolates $A, ${A:-default} and the like, which may be nested."""
    result, place = "", 0
    while found := _REFERENCE.search(text, place):
        inputs.step()
        result, place = result + text[place : found.start()], found.end()
        if not (name := found["bare"] or found["name"]):
            result += "$"
            continue
        other, sign = "", found["sign"] or ""
        if found["name"]:
            end = _closing_brace(text, place)
            other, place = text[place:end], end + 1
        value = inputs.value(name)
        value = variables.get(name) if value is None else value
        if not sign.endswith(("-", "+")):
            result += unknown(name) if value is None else value
            continue
        if value is None or variable_of(value):
            inputs.defaulted[name], value = None, None
        is_set = bool(value) if sign.startswith(":") else value is not None
        if is_set == sign.endswith("+"):
            result += _filled(other, variables, inputs)
        elif is_set:
            result += value or ""
    return (result + text[place:])[:1_000_000]


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    return len(text)


def _extended(
    service: Any, document: Any, inputs: Inputs, onto: dict[str, Any], level: int = 0
) -> dict[str, Any]:
    """Merges a service, after whatever it extends, onto what earlier files have said."""
    own = mapping(service)
    if not (base := own.get("extends")):
        return _merged(onto, own)
    name, file = (base, None) if isinstance(base, str) else (at(base, "service"), at(base, "file"))
    document = (mapping_in(inputs.text_of(str(file)) or "") or {}) if file else document
    found = mapping(at(document, "services")).get(str(name))
    if found is None or level == _MOST_BASES:
        return _merged(onto, own) | {"extends": str(file or name)}
    if folder := os.path.dirname(str(file or "")):
        document = {
            "services": {k: _from(folder, v) for k, v in mapping(at(document, "services")).items()}
        }
        found = document["services"][str(name)]
    inherited = _extended(found, document, inputs, onto, level + 1)
    merged = {key: value for key, value in _merged(inherited, own).items() if key != "extends"}
    return merged | {key: value for key, value in inherited.items() if key == "extends"}


def _from(folder: str, service: Any) -> dict[str, Any]:
    """Makes the paths of a service in another folder start beside the text."""

    def moved(entry: Any, key: str) -> Any:
        if isinstance(entry, dict):
            return entry | ({key: moved(entry[key], key)} if key in entry else {})
        path = as_text(entry)
        is_relative = path.startswith(".") if key == "source" else not path.startswith(("~", "$"))
        return os.path.join(".", folder, path) if is_relative else entry

    own = copy.copy(mapping(service))
    for name, key in (("volumes", "source"), ("env_file", "path")):
        own[name] = [moved(entry, key) for entry in listed(own.get(name))]
    if isinstance(own.get("extends"), dict):
        own["extends"] = moved(own["extends"], "file")
    return own


def _merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    if isinstance(own, Tagged):
        base = {key: value for key, value in base.items() if key not in own.replaced}
    merged = base | own
    for key in base.keys() & own.keys() - {*_REPLACED_WHOLE}:
        if own[key] is None:
            continue
        if key == "environment":
            merged[key] = _merged(_environment(base[key]), _environment(own[key]))
        elif isinstance(base[key], dict) and isinstance(own[key], dict):
            merged[key] = _merged(base[key], own[key])
        elif isinstance(base[key], list) or key == "env_file":
            merged[key] = [*listed(base[key]), *listed(own[key])]
    return merged


def _environment(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    entries = (as_text(entry).partition("=") for entry in listed(value))
    return {name.strip(): text if has_value else None for name, has_value, text in entries}


def _read_variables(
    service: dict[str, Any], launch: ImportedLaunch, variables: dict[str, str], inputs: Inputs
) -> None:
    given: dict[str, Any] = {}
    for entry in listed(service.get("env_file")):
        file = as_text(at(entry, "path") if isinstance(entry, dict) else entry)
        if mapping(entry).get("required") is False and inputs.text_of(file) is None:
            launch.left_out.append(f"{file}: it is optional, and not there")
            continue
        for name, (text, is_literal) in containers.variables_from(file, launch, inputs).items():
            known = {key: value for key, value in given.items() if value is not None} | variables
            given[name] = text if is_literal or text is None else _filled(text, known, inputs)
    for name, value in (given | _environment(service.get("environment"))).items():
        launch.env[name] = (
            _filled(f"${name}", variables, inputs) if value is None else as_text(value)
        )


def _read_files(
    service: dict[str, Any], document: dict[str, Any], launch: ImportedLaunch, inputs: Inputs
) -> None:
    for volume in listed(service.get("volumes")):
        if isinstance(volume, dict):
            source = as_text(volume.get("source") or volume.get("type"))
            is_relative = volume.get("type") == "bind" and source[:1].isalnum()
            mode = "ro" if volume.get("read_only") else "rw"
            volume = f"{'./' * is_relative}{source}:{as_text(volume.get('target'))}:{mode}"
        containers.add_mount(launch, as_text(volume), inputs)
    for entry in listed(service.get("configs")):
        name = as_text(at(entry, "source") if isinstance(entry, dict) else entry)
        place = as_text(mapping(entry).get("target") or f"/{name}")
        config = mapping(mapping(document.get("configs")).get(name))
        if file := config.get("file"):
            launch.mounts[place] = Mount(inputs.on_host(as_text(file)), is_read_only=True)
        else:
            launch.mounts[place] = Mount(f"the config {name}")
            launch.files[place] = as_text(config.get("content")).replace("$$", "$")


def _read_options(service: dict[str, Any], launch: ImportedLaunch, inputs: Inputs) -> None:
    launch.image = as_text(service.get("image")) or unknown("the:image that compose builds")
    launch.replicas = count(at(service, "deploy.replicas")) or 1
    for name, limit in mapping(service.get("ulimits")).items():
        soft = at(limit, "soft") if isinstance(limit, dict) else limit
        containers.take_option(launch, "--ulimit", f"{name}={as_text(soft)}", inputs)
    for key, value in service.items():
        if key in _AS_OPTIONS:
            for one in listed(value):
                one = f"{one.get('source')}:{one.get('target')}" if isinstance(one, dict) else one
                containers.take_option(launch, _AS_OPTIONS[key], as_text(one), inputs)
        elif key == "extends":
            cause = "the service extends it, and it is not there; put it beside the text"
            launch.gaps.append(Gap(PurePath(value).name, cause))
        elif key not in _READ and not key.startswith("x-"):
            launch.left_out.append(f"{key}: {containers.NO_SUCH_KEY}")


def _words(value: Any, name: str) -> list[str] | None:
    if not isinstance(value, str):
        return None if value is None else [*map(as_text, listed(value))]
    try:
        return [word for word in shlex.split(value) if word != "\n"]
    except ValueError as error:
        raise UsageError(f"{name} cannot be split into words: {str(error).lower()}") from None
