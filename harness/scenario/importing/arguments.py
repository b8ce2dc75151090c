"""From a command's words, or from settings by name, to flags as vLLM would read them."""

import json
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from harness.core.compat.flags import PARALLEL_FLAGS, canonical_flag
from harness.core.compat.options import known_flags
from harness.scenario.importing.unknowns import MARK, UNKNOWN

_FLAG = re.compile(r"\s*(--?[A-Za-z][\w.+-]*)(?:=(.*)|\s*)", re.DOTALL | re.ASCII)
_WITH_ITS_VALUE = re.compile(r"\s*--[a-z][\w.-]*\s+\S.*", re.DOTALL | re.ASCII)
_TYPESET_DASHES = re.compile(r"^-?[\u2013\u2014]-?(?=[a-z]+-[a-z-]+(?:=|$))")
_OPTIMISATION = re.compile(r"-O=?(\d|\{.*)", re.DOTALL)
_SWITCH = re.compile(
    r"(?!disable-access-log-for)(?:enable|disable|no|enforce|trust|skip|is)-[\w-]+|[\w-]+-(?:lb|only)"
    r"|async-scheduling|headless"
)
_TAKES_SEVERAL = ("served-model-name", "lora-modules", "prompt-adapters", "ignore-patterns")
_TAKES_ONE = (*PARALLEL_FLAGS, "model", "host", "port", "max-model-len", "gpu-memory-utilization")
# No other program that takes a model has these.
_SURELY_VLLMS = {
    *("tensor-parallel-size", "data-parallel-size", "pipeline-parallel-size", "max-model-len"),
    *("enforce-eager", "gpu-memory-utilization", "max-num-seqs", "enable-expert-parallel"),
}

# The options of `vllm bench serve` that make a load, and those whose names begin like them.
_OF_THE_BENCHMARK = (
    *("num-prompts", "num-warmups", "max-concurrency", "request-rate", "request-id-prefix"),
    *("random-input-len", "random-output-len", "random-prefix-len", "random-range-ratio"),
    *("input-len", "output-len", "input", "output", "model"),
)
_OF_THE_CLIENT = re.compile(r"model|host|port|base-url|served-model-name|(?:save|result)-.*")


def parse_arguments(
    words: Sequence[str], known: Collection[str] | None = None
) -> tuple[dict[str, Any], list[str]]:
    """Returns a command's flags, and the words that belong to none, other than its model."""
    groups: list[tuple[str, list[str]]] = [("", [])]
    for word in (part for one in words for part in _apart(_TYPESET_DASHES.sub("--", one))):
        if found := _OPTIMISATION.fullmatch(word):
            groups += [("optimization-level" if found[1].isdigit() else "O", [found[1]]), ("", [])]
        elif found := _FLAG.fullmatch(word):
            name = long_name(found[1], known)
            groups += [(name, [])] if found[2] is None else [(name, [found[2]]), ("", [])]
        else:
            groups[-1][1].append(word)
    flags: dict[str, Any] = {}
    strays: list[str] = []
    for name, values in groups:
        own = _values_of(name, values)
        strays += [word for word in values[len(own) :] if word.strip() not in ("", "--")]
        name = re.sub(r"^O\b", "compilation-config", name)
        typed = [word if _is_a_name(name) else typed_value(word) for word in own] or [True]
        if name.startswith("no-") and typed == [True]:
            flags[name.removeprefix("no-")] = False
        elif name.endswith("+") and name in flags:  # each adds to a list
            flags[name] = f"{flags[name]},{typed[0]}"
        elif name:
            flags[name] = typed[0] if len(typed) == 1 else typed
    if strays and "model" not in flags:
        flags["model"] = strays[0]
        # "$@" may hold the flags as well as the model.
        strays = strays if strays[0].startswith(f"{UNKNOWN}@") else strays[1:]
    return flags, strays


def _is_a_name(flag: str) -> bool:
    """Whether a value such as 1.10 is no number."""
    return flag in ("model", "served-model-name") or flag.endswith("revision")


def _apart(word: str) -> list[str]:
    """Splits a flag from a value that a list of arguments has in the same entry."""
    with suppress(ValueError):
        if _WITH_ITS_VALUE.fullmatch(word):
            name, value = word.split(None, 1)
            return [name, value.strip()] if value.startswith("{") else shlex.split(word)
    return [word]


def _values_of(name: str, words: list[str]) -> list[str]:
    """Returns those of the words after a flag that are its own."""
    is_boolean = [word.lower() for word in words[:1]] in (["true"], ["false"])
    if not name or (_SWITCH.fullmatch(name) and not is_boolean):
        return []
    if name in _TAKES_ONE or is_boolean or "".join(words[:1]).startswith("{"):
        return words if name in _TAKES_SEVERAL else words[:1]
    own = words[:1]
    for word in words[1:]:
        is_model = len(words) == 2 and "/" in word and name not in _TAKES_SEVERAL
        if is_model or MARK.fullmatch(word) or not word.strip():
            break
        own.append(word)
    return own


def long_name(name: str, known: Collection[str] | None = None) -> str:
    """Writes a flag out. As in vLLM, any start of a name will do that only one flag has."""
    flag, dot, field = canonical_flag(name).partition(".")
    known = known_flags() if known is None else known
    bare = flag if flag in known else flag.removeprefix("no-")
    completions = [other for other in known if other.startswith(bare)]
    if bare not in known and len(completions) == 1:
        flag = flag.removesuffix(bare) + completions[0]
    return flag + dot + field


def is_known(flag: str) -> bool:
    return flag.partition(".")[0] in known_flags()


def are_vllms(words: Sequence[str]) -> bool:
    """Whether a program's arguments can only be meant for vLLM."""
    return bool(_SURELY_VLLMS & parse_arguments(words)[0].keys())


def typed_value(word: str) -> Any:
    """Parses a boolean, a number or a JSON object, if vLLM would get the same value from it."""
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    with suppress(ValueError, RecursionError):
        value = json.loads(word)
        is_number = type(value) in (int, float) and str(value) in (word, word.rstrip("0"))
        if isinstance(value, dict) or is_number:
            return value
    return word


def flags_by_name(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Reads settings such as `max_model_len: 8` or `maxModelLen: 8` as flags."""
    flags = {}
    for key, value in settings.items():
        name, dot, field = key.partition(".")
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", name.replace("LoRA", "Lora")).lower()
        name = long_name(name + dot + field)
        if name.startswith("no-") and value in (True, ""):
            flags[name.removeprefix("no-")] = False
        elif value == "" and _SWITCH.fullmatch(name):
            flags[name] = True
        elif value not in (None, "", [], {}):
            is_text = isinstance(value, str) and not _is_a_name(name)
            flags[name] = typed_value(value) if is_text else value
    return flags


def load_of(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the load of `vllm bench serve`, with its defaults, and the flags that it leaves."""
    flags = parse_arguments(words, _OF_THE_BENCHMARK)[0]

    def take(*names: str, default: int | None = None) -> Any:
        given = (name for name in names if type(flags.get(name)) in (int, float))
        return flags.pop(next(given, ""), default)

    load: dict[str, Any] = {}
    if most := take("max-concurrency"):
        load = {"pattern": "concurrency", "concurrency": most}
    elif rate := take("request-rate"):
        load = {"pattern": "poisson", "rate": rate}
    load["requests"] = take("num-prompts", default=1000)
    load["prompt_tokens"] = take("random-input-len", "input-len", "input", default=1024)
    load["output_tokens"] = take("random-output-len", "output-len", "output", default=128)
    if load.get("concurrency", 0) > load["requests"] > 0:
        load["concurrency"] = load["requests"]
    return load, [name for name in flags if not _OF_THE_CLIENT.fullmatch(name)]
