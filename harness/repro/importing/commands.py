"""The commands in a text that start vLLM or send it a load, with their flags."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.events import AliasEvent

from harness.core.compat.flags import COMPILE_CACHES, canonical_flag
from harness.repro.importing.launch import UNKNOWN, UNREAD, ImportedLaunch
from harness.repro.importing.shell import Shell, ShellCommand, assignment_in
from harness.run.environment import is_forwarded

_FLAG = re.compile(r"(--?[A-Za-z][\w.+-]*)(?:=(.*))?", re.DOTALL | re.ASCII)
_TYPESET_DASHES = re.compile(r"^-?[\u2013\u2014]-?(?=[a-z]+-[a-z-]+(?:=|$))")
_OPTIMISATION = re.compile(r"-O=?(\d|\{.*)", re.DOTALL)
_SWITCH = re.compile(r"(?:enable|disable|no|enforce|trust|skip)-[\w-]+|async-scheduling|headless")
_TAKES_SEVERAL = ("served-model-name", "lora-modules", "prompt-adapters", "ignore-patterns")


_SERVER_MODULE = re.compile(r"vllm\.entrypoints\.[\w.]*api_server|(?:.*/)?api_server\.py")
_OFFLINE_EXAMPLE = re.compile(r"(?:.*/)?data_parallel\w*\.py")
_OF_THE_EXAMPLE = {"dp-size": "data-parallel-size", "tp-size": "tensor-parallel-size"}
_SURELY_VLLMS = {"tensor-parallel-size", "data-parallel-size", "max-model-len", "enforce-eager"}
_OF_LIBRARIES = ("CUDA_", "OMP_", "RAY_", "TRITON_", "FLASHINFER_", "NVSHMEM_", "UCX_", "HF_")
_DOCKER_SWITCH = re.compile(
    r"-[ditPq]+|--(?:rm|detach|interactive|tty|privileged|init|read-only|quiet|publish-all"
    r"|oom-kill-disable|no-healthcheck|sig-proxy|replace)"
)
_DOCKER_SHORT = {"-e": "--env", "-v": "--volume", "-u": "--user"}


_BLOCK = re.compile(
    r"^ *```(?:ya?ml)? *\n(.*?)^ *```|<<-? *['\"]?(\w+)[^\n]*\n(.*?)^\2$", re.S | re.M
)
_CONFIG_KEYS = {"model", "tensor-parallel-size", "data-parallel-size", "max-model-len", "port"}
_LARGEST = 1 << 20


def launches_in(commands: list[ShellCommand]) -> list[ImportedLaunch]:
    """Finds the commands that start vLLM. Partial ones count only if there is no complete one."""
    found = [launch for command in commands for launch in _launches(command)]
    return [launch for launch in found if launch.is_whole] or found


def _launches(command: ShellCommand) -> Iterator[ImportedLaunch]:
    words, source = command.words, f"the command at line {command.line}"
    env = {name: value for name, value in command.exported.items() if _bears_on_vllm(name)}
    env |= command.own_env
    for place, word in enumerate(words):
        program, rest = PurePath(word).name, words[place + 1 :]
        if program in ("docker", "podman") and rest[:1] == ["run"]:
            yield from _in_container(rest[1:], ImportedLaunch(source), command)
        elif program == "vllm" and rest[:1] == ["serve"]:
            # Without a flag or a path, it is a sentence about the command.
            if any(re.match("--?[A-Za-z]", one) or {"/", UNKNOWN} & {*one} for one in rest) or (
                place == 0 and len(rest) == 2
            ):
                yield ImportedLaunch(source, parse_arguments(rest[1:]), env)
        elif _SERVER_MODULE.fullmatch(word) and any(one.startswith("-") for one in rest):
            yield ImportedLaunch(source, parse_arguments(rest), env)
        elif _OFFLINE_EXAMPLE.fullmatch(word):
            flags = {_OF_THE_EXAMPLE.get(k, k): v for k, v in parse_arguments(rest).items()}
            yield ImportedLaunch(source, flags, env, is_whole=False, is_offline=True)
        elif word == "-c" and rest:
            inner = launches_in([*Shell().commands(rest[0])])
            yield from (replace(one, source=source, env=env | one.env) for one in inner)
        elif place <= (words[0] == "command:") and word.startswith("--"):
            if _SURELY_VLLMS & (flags := parse_arguments(words[place:])).keys():
                yield ImportedLaunch(
                    f"the flags at line {command.line}", flags, env, is_whole=False
                )
        else:
            env |= assignment_in(word)  # as after `env` or `sudo`
            continue
        return


def _bears_on_vllm(name: str) -> bool:
    """Tells whether an exported variable is for vLLM or its libraries, and not for the script."""
    return is_forwarded(name) or name.startswith(_OF_LIBRARIES) or name in COMPILE_CACHES


def _in_container(
    words: list[str], launch: ImportedLaunch, command: ShellCommand
) -> Iterator[ImportedLaunch]:
    """Reads the words after `docker run`."""
    rest, options = list(words), []
    while rest and rest[0].startswith("-"):
        name, has_value, value = rest.pop(0).partition("=")
        if not has_value and not _DOCKER_SWITCH.fullmatch(name) and rest:
            value = rest.pop(0)
        options.append((_DOCKER_SHORT.get(name, name), value))
    if not rest:
        return
    launch.image, entrypoint = rest.pop(0), dict(options).get("--entrypoint", "").split()
    for name, value in options:
        _take_option(launch, name, value, command.exported | command.own_env)
    if inner := launches_in([ShellCommand(command.line, entrypoint + rest, {}, {})]):
        flags, env, is_whole = inner[0].flags, launch.env | inner[0].env, not inner[0].is_offline
        yield replace(launch, flags=flags, env=env, is_whole=is_whole, is_offline=not is_whole)
    elif "vllm" in launch.image and rest and not entrypoint and rest[0] not in ("bash", "sh"):
        yield replace(launch, flags=parse_arguments(rest))


def _take_option(launch: ImportedLaunch, name: str, value: str, outer: dict[str, str]) -> None:
    if name == "--env":
        launch.env |= assignment_in(value) or {value: outer.get(value, UNKNOWN)}
    elif name == "--env-file":
        launch.left_out.append("--env-file: the text does not hold its variables")
    elif name == "--volume" and ":" in value:
        source, place, *_ = value.split(":")
        launch.mounts[place] = source
    elif name == "--mount":
        parts = {k: v for k, _, v in (part.partition("=") for part in value.split(","))}
        place = parts.get("target") or parts.get("dst") or parts.get("destination", "")
        launch.mounts[place] = parts.get("source") or parts.get("src", "")
    elif name == "--shm-size" and (size := re.fullmatch(r"(?i)([\d.]+)([kmg])i?b?", value)):
        launch.keys["shm_size"] = f"{size[1]}{size[2].upper()}iB"
    elif name == "--user" or (name, value) == ("--ipc", "host"):
        launch.keys.setdefault("container", {})[name[2:]] = value


def parse_arguments(words: Sequence[str]) -> dict[str, Any]:
    """Turns a command's words into flags, without a vLLM to say which flags exist.

    The first word that belongs to no flag is the model.
    """
    groups: list[tuple[str, list[str]]] = [("", [])]
    for word in (_TYPESET_DASHES.sub("--", word) for word in words):
        if found := _OPTIMISATION.fullmatch(word):
            groups += [("O", [found[1]]), ("", [])]
        elif found := _FLAG.fullmatch(word):
            name = canonical_flag(found[1])
            groups += [(name, [])] if found[2] is None else [(name, [found[2]]), ("", [])]
        else:
            groups[-1][1].append(word)
    flags: dict[str, Any] = {}
    strays: list[str] = []
    for name, values in groups:
        is_boolean = [value.lower() for value in values[:1]] in (["true"], ["false"])
        if not name or (_SWITCH.fullmatch(name) and not is_boolean):
            strays, values = strays + values, []
        elif name not in _TAKES_SEVERAL and len(values) == 2 and "/" in values[1]:
            strays += [values.pop()] if not strays else []
        if UNKNOWN in values[1:]:
            strays, values = [*strays, UNKNOWN], values[: values.index(UNKNOWN, 1)]
        name = re.sub(r"^O\b", "compilation-config", name)
        typed = [*map(_typed, values)] or [True]
        if name.startswith("no-") and typed == [True]:
            flags[name.removeprefix("no-")] = False
        elif name:
            flags[name] = typed[0] if len(typed) == 1 else typed
    if strays and "model" not in flags:
        flags["model"] = strays.pop(0)
    return flags | ({UNREAD: True} if strays else {})


def _typed(word: str) -> Any:
    """Parses a boolean, a number or a JSON object, if vLLM would get the same value from it."""
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    with suppress(ValueError, RecursionError):
        value = json.loads(word)
        is_number = type(value) in (int, float) and str(value) in (word, word.rstrip("0"))
        if isinstance(value, dict) or is_number:
            return value
    return word


def load_in(commands: list[ShellCommand]) -> dict[str, Any] | None:
    """Returns the load of the first `vllm bench serve`, with that tool's defaults."""
    for command in commands:
        if not re.search(
            r"(?:vllm bench serve|benchmark_serving\.py) .*--", " ".join(command.words)
        ):
            continue
        flags = {k: v for k, v in parse_arguments(command.words).items() if type(v) in (int, float)}
        load: dict[str, Any] = {}
        if most := flags.get("max-concurrency"):
            load = {"pattern": "concurrency", "concurrency": most}
        elif rate := flags.get("request-rate"):
            load = {"pattern": "poisson", "rate": rate}
        return load | {
            "requests": flags.get("num-prompts", 1000),
            "prompt_tokens": flags.get("random-input-len", flags.get("input-len", 1024)),
            "output_tokens": flags.get("random-output-len", flags.get("output-len", 128)),
        }
    return None


def fill_in_config(launch: ImportedLaunch, text: str, folder: Path) -> None:
    """Adds the flags of `--config`, from a file beside the text or a code block in it.

    The command line wins, as in vLLM.
    """
    if not (name := str(launch.flags.pop("config", ""))):
        return
    from_file = next(filter(None, map(_flags_in, _files(name, folder))), None)
    blocks = (_flags_in(block[1] or block[3] or "") for block in _BLOCK.finditer(text))
    if flags := from_file or next((own for own in blocks if _CONFIG_KEYS & own.keys()), None):
        launch.flags = flags | launch.flags
        if not from_file:
            launch.assumed.append(f"a code block in the text is {name}")
    else:
        launch.is_whole = False
        launch.left_out.append(f"--config: put {PurePath(name).name} beside the text, as YAML")


def _files(name: str, folder: Path) -> Iterator[str]:
    """Reads the YAML file only from within `folder`, since the text may be anybody's."""
    for file in () if UNKNOWN in name else (folder / name, folder / PurePath(name).name):
        is_beside = file.suffix in (".yaml", ".yml") and file.resolve().is_relative_to(folder)
        if is_beside and file.is_file() and file.stat().st_size <= _LARGEST:
            yield file.read_text("utf-8-sig", errors="replace")


def _flags_in(text: str) -> dict[str, Any]:
    yaml = YAML(typ="safe", pure=True)
    try:
        # An alias can make a few lines stand for any amount.
        if len(text) > _LARGEST or any(isinstance(e, AliasEvent) for e in yaml.parse(text)):
            return {}
        keys = yaml.load(text)
    except (YAMLError, ValueError, TypeError, RecursionError):
        return {}
    entries = keys.items() if isinstance(keys, dict) else ()
    # vLLM passes over a `false` in this file.
    return {canonical_flag(str(k)): v for k, v in entries if v is not None and v is not False}
