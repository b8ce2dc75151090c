"""Fitting a scenario's flags and variables to those that one vLLM has."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import JsonValue

from harness.dialect import all2all
from harness.dialect.versions import in_range
from harness.errors import CannotRunHere

# Each variable became the flag.
FORMER_VARIABLES = {
    "all2all-backend": all2all.VARIABLE,
    "attention-backend": "VLLM_ATTENTION_BACKEND",
}
RENAMED = (
    ("guided-decoding-backend", "structured-outputs-config.backend"),
    ("rope-scaling", "hf-overrides.rope_scaling"),
)
OPPOSITES = ("disable-log-requests", "enable-log-requests")


@dataclass(frozen=True)
class Vocabulary:
    """What a vLLM's source names. Empty where it is not laid out as expected."""

    engine_flags: frozenset[str] = frozenset()
    server_flags: frozenset[str] = frozenset()
    variables: frozenset[str] = frozenset()


@dataclass
class Options:
    flags: dict[str, JsonValue]
    env: dict[str, str]
    notes: list[str] = field(default_factory=list)


def fit_options(
    flags: Mapping[str, JsonValue],
    env: Mapping[str, str],
    version: str,
    vocabulary: Vocabulary,
    is_offline: bool,
) -> Options:
    """Raises CannotRunHere for a flag that this vLLM lacks under every name."""
    options = Options(dict(flags), dict(env))
    backend = all2all.backend_in(flags, env)
    if backend in all2all.REMOVED and in_range(version, all2all.REMOVED[backend]):
        raise CannotRunHere(f"vLLM {version} no longer has the all-to-all back end {backend}")
    if not (vocabulary.engine_flags and vocabulary.server_flags):
        return options

    known = vocabulary.engine_flags | (frozenset() if is_offline else vocabulary.server_flags)
    for flag in flags:
        if not _is_among(flag, known) and not _translate(flag, options, known, vocabulary):
            if _is_among(flag, vocabulary.server_flags):
                raise CannotRunHere(f"only the server takes --{flag}, and this case is offline")
            close = difflib.get_close_matches(flag, known, 1, 0.85)
            hint = f"; it has --{close[0]}" if close else ""
            raise CannotRunHere(f"vLLM {version} lacks --{flag}{hint}")
    for name in env:
        if vocabulary.variables and name.startswith("VLLM_") and name not in vocabulary.variables:
            flag = next((f for f, variable in FORMER_VARIABLES.items() if variable == name), "")
            if flag in known:
                options.flags.setdefault(flag, options.env.pop(name))
                options.notes.append(f"{name} is --{flag} in this vLLM")
            else:  # a plugin may still read it
                options.notes.append(f"{name} is not a variable that this vLLM knows")
    return options


def _is_among(flag: str, known: frozenset[str]) -> bool:
    """vLLM takes abbreviations, and `no-` before a switch."""
    name = flag.partition(".")[0]
    return name.removeprefix("no-") in known or any(other.startswith(name) for other in known)


def _translate(flag: str, options: Options, known: frozenset[str], vocabulary: Vocabulary) -> bool:
    value = options.flags[flag]
    others = [other for pair in (*RENAMED, OPPOSITES) if flag in pair for other in pair]
    if (variable := FORMER_VARIABLES.get(flag)) and variable in vocabulary.variables:
        options.env[variable], now = str(value), variable
    elif other := next((other for other in others if _is_among(other, known)), None):
        now = f"--{other}"
        if flag not in OPPOSITES:
            options.flags[other] = value
        elif not value:  # each was the way out of its release's default
            options.flags[other] = True
    else:
        return False
    del options.flags[flag]
    options.notes.append(f"--{flag} is set through {now} in this vLLM")
    return True
