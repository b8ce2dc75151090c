"""Fitting a scenario's flags and variables to those that one vLLM has."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from pydantic import JsonValue

from harness.core.compat.versions import in_range
from harness.core.errors import CannotRunHere, WouldNotStart

# The all-to-all back ends carry tokens between the experts of DP ranks.
VARIABLE = "VLLM_ALL2ALL_BACKEND"  # what became --all2all-backend
# vLLM only warns of these, and runs another back end.
REMOVED = {"pplx": ">=0.17", "naive": ">=0.19"}
# The releases in which vLLM turns CUDA graphs off for a back end.
WITHOUT_GRAPHS = {"deepep_high_throughput": "!=0.10.2", "moonep": ">=0.31"}
# What vLLM's log calls each one's manager: its class, or before 0.11.1 a few words.
MANAGERS = {
    "allgather_reducescatter": ("AgRsAll2AllManager", "AllGather-ReduceScatter"),
    "naive": ("NaiveAll2AllManager", "naive"),
    "pplx": ("PPLXAll2AllManager", "PPLX"),
    "deepep_high_throughput": ("DeepEPHTAll2AllManager", "DeepEP High-Throughput"),
    "deepep_low_latency": ("DeepEPLLAll2AllManager", "DeepEP Low-Latency"),
    "deepep_v2": ("DeepEPV2All2AllManager",),
    "flashinfer_all2allv": (
        *("FlashInferNVLinkTwoSidedManager", "FlashInferAllToAllManager", "Flashinfer all2allv"),
    ),
    "flashinfer_nvlink_two_sided": ("FlashInferNVLinkTwoSidedManager",),
    "flashinfer_nvlink_one_sided": ("FlashInferNVLinkOneSidedManager",),
    "mooncake_ep": ("MooncakeEPAll2AllManager",),
    "moonep": ("MoonEPAll2AllManager",),
    "nixl_ep": ("NixlEPAll2AllManager",),
    "passthrough": ("PassThroughAll2AllManager",),
    **dict.fromkeys(
        ("mori", "mori_high_throughput", "mori_low_latency"),
        ("MoriAll2AllManager", "MoriEPv2All2AllManager"),
    ),
}

# Each variable became the flag.
FORMER_VARIABLES = {
    "all2all-backend": VARIABLE,
    "attention-backend": "VLLM_ATTENTION_BACKEND",
}
RENAMED = (
    ("guided-decoding-backend", "structured-outputs-config.backend"),
    ("rope-scaling", "hf-overrides.rope_scaling"),
)
OPPOSITES = ("disable-log-requests", "enable-log-requests")


class UnknownFlag(WouldNotStart):
    """A flag that no known vLLM has. It is an error, since a skip would go unnoticed for ever."""


@dataclass(frozen=True)
class Vocabulary:
    """The flags and variables in one vLLM's source. They are empty if it could not be read."""

    engine_flags: frozenset[str] = frozenset()
    server_flags: frozenset[str] = frozenset()
    variables: frozenset[str] = frozenset()
    plugins: frozenset[str] = frozenset()  # those that other packages register


@dataclass
class FittedOptions:
    """A scenario's flags and variables as one vLLM takes them, with a note for each change."""

    flags: dict[str, JsonValue]
    env: dict[str, str]
    notes: list[str] = field(default_factory=list)


def backend_in(flags: Mapping[str, JsonValue], env: Mapping[str, str]) -> str:
    """Returns the all-to-all back end that a scenario asks for, or "" if vLLM is to choose."""
    backend = str(flags.get("all2all-backend", env.get(VARIABLE, "")))
    return "" if backend == "auto" else backend


@cache
def known_flags() -> frozenset[str]:
    """Returns the flags of all checked releases. `ci.check_versions` keeps them complete."""
    return frozenset(Path(__file__).with_name("known_flags.txt").read_text().split())


def unknown_flags(
    flags: Iterable[str], plugin_flags: Collection[str], own: frozenset[str] = frozenset()
) -> list[str]:
    """Returns a message for each flag that is neither in a known release nor among `own`."""
    return [
        _why_unknown(flag.partition(".")[0], own)
        for flag in flags
        if not (_is_listed(flag, plugin_flags) or _is_among(flag, own))
        if not _is_among(flag, known_flags())
    ]


def fit_options(
    flags: Mapping[str, JsonValue],
    env: Mapping[str, str],
    version: str,
    vocabulary: Vocabulary,
    is_offline: bool,
    plugin_flags: Collection[str] = (),
) -> FittedOptions:
    """Translates flags and variables into those of one vLLM.

    Raises CannotRunHere for a flag that only other releases have, and UnknownFlag if none has it.
    """
    options = FittedOptions(dict(flags), dict(env))
    is_readable = bool(vocabulary.engine_flags and vocabulary.server_flags)
    own = vocabulary.engine_flags | vocabulary.server_flags
    # First, so that no skip hides it.
    if is_readable and (causes := unknown_flags(flags, plugin_flags, own)):
        raise UnknownFlag(f"on vLLM {version}, {'; '.join(causes)}")
    backend = backend_in(flags, env)
    if backend in REMOVED and in_range(version, REMOVED[backend]):
        raise CannotRunHere(f"vLLM {version} no longer has the all-to-all back end {backend}")
    if not is_readable:
        return options

    known = vocabulary.engine_flags | (frozenset() if is_offline else vocabulary.server_flags)
    for flag in flags:
        is_taken = _is_among(flag, known) or _is_listed(flag, plugin_flags)
        if not is_taken and not _translate(flag, options, known, vocabulary):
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
    """Whether vLLM would take the flag, also as an abbreviation or with `no-` before a switch."""
    name = _bare(flag)
    if name in known or flag in known:
        return True
    if name in known_flags():  # --device is not short for --device-ids
        return False
    completions = _completions(name, known)
    # A source also has names that are no flags, and those make no abbreviation ambiguous.
    return bool(completions) and len(completions & known_flags()) <= 1


def _is_listed(flag: str, names: Collection[str]) -> bool:
    return _bare(flag) in map(_bare, names)


def _bare(flag: str) -> str:
    return flag.partition(".")[0].removeprefix("no-")


def _completions(name: str, known: frozenset[str]) -> set[str]:
    return {other for other in known if other.startswith(name)}


def _why_unknown(flag: str, own: frozenset[str]) -> str:
    name = _bare(flag)
    if meant := sorted(_completions(name, own) or _completions(name, known_flags())):
        return f"--{flag} is short for several flags, such as --{meant[0]}; write it out"
    close = difflib.get_close_matches(name.lower(), own | known_flags(), 1, 0.7)
    if name[:1] == "O" and name[1:].isdigit():
        close = ["optimization-level"]
    guess = f"did you mean --{flag.removesuffix(name)}{close[0]}? If" if close else "if"
    return (
        f"--{flag} is a flag of no known release; {guess} a plugin or a newer vLLM has it, "
        "list it under `plugin_flags`"
    )


def _translate(
    flag: str, options: FittedOptions, known: frozenset[str], vocabulary: Vocabulary
) -> bool:
    """Replaces a flag with this vLLM's name for it, and returns whether there is one."""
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
