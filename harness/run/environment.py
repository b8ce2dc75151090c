"""The user's variables that reach vLLM in every runtime, and the secrets among all of them."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from harness.core.compat.flags import COMPILE_CACHES, why_variable_is_reserved
from harness.core.errors import MachineError
from harness.core.recording.secrets import DISTINCTIVE_LENGTH, Masker, secrets_in
from harness.scenario.schema import Scenario
from harness.scenario.settings import Settings
from harness.scenario.values import with_values, written_secrets

_FORWARDED_PREFIXES = ("VLLM_", "NCCL_", "GLOO_", "TORCH_", "PYTORCH_")
_FORWARDED_NAMES = (
    "HF_ENDPOINT",
    "HF_HUB_OFFLINE",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_ENABLE_COREDUMP_ON_EXCEPTION",
)


def is_forwarded(name: str) -> bool:
    return (
        (name.startswith(_FORWARDED_PREFIXES) or name in _FORWARDED_NAMES)
        and not name.startswith("VLLM_HARNESS_")
        and name not in (*COMPILE_CACHES, "VLLM_HOST_IP")  # private, and loopback
    )


def forwarded_variables(host: Mapping[str, str]) -> dict[str, str]:
    forwarded = {
        name: value
        for name, value in host.items()
        if is_forwarded(name) and not why_variable_is_reserved(name, value)
    }
    if token := _hub_token(host):
        forwarded["HF_TOKEN"] = token
    return forwarded


def variables_for_nodes(settings: Settings) -> dict[str, str]:
    """Gives the forwarded variables of this process and, over those, of `ssh-env`."""
    given = settings.ssh_env if settings.runtime == "ssh" else {}
    return forwarded_variables(os.environ | {k: v for k, v in given.items() if is_forwarded(k)})


def masker_for(scenario: Scenario | None = None, also: Iterable[str] = ()) -> Masker:
    """Makes the masker for the secrets of the scenario and of this process's environment."""
    found = written_secrets(scenario.model_dump(mode="json")) if scenario else set()
    found |= secrets_in(os.environ) | secrets_in(forwarded_variables(os.environ))
    named = {name: os.environ.get(name, "") for name in scenario.secret_names} if scenario else {}
    return Masker({*found, *also}, named)


def secrets_for(scenario: Scenario) -> dict[str, str]:
    """Gives the value of each `${NAME}` in the scenario."""
    values = {name: os.environ.get(name, "") for name in scenario.secret_names}
    if unset := [name for name, value in values.items() if not value]:
        raise MachineError(f"the scenario needs {' and '.join(unset)} set in the environment")
    for name, value in values.items():
        if len(value.strip()) < DISTINCTIVE_LENGTH:
            raise MachineError(
                f"{name} has fewer than {DISTINCTIVE_LENGTH} characters, so it cannot be told from "
                "a log's own words and masked; use a longer secret, or write a plain value out"
            )
    return values


def api_key_for(scenario: Scenario, host_variables: Mapping[str, str]) -> str | None:
    """Gives the API key that the client has to send, if the server has one."""
    given = scenario.flags.get("api-key") or scenario.env.get("VLLM_API_KEY")
    key = with_values(given, secrets_for(scenario))
    key = host_variables.get("VLLM_API_KEY") if key is None else key
    key = str(key[0] if isinstance(key, list) else key) if key else None
    if key and not (key.isascii() and key.isprintable() and key == key.strip()):
        cause = "a line end, a space at one end, or a character outside ASCII"
        raise MachineError(f"the API key has {cause}, which an HTTP header cannot carry")
    return key


def hub_token_for(scenario: Scenario) -> str | None:
    """Gives the scenario's Hugging Face token, or else the user's."""
    flag = scenario.flags.get("hf-token")
    given = flag if isinstance(flag, str) else scenario.env.get("HF_TOKEN")
    token: str | None = with_values(given, secrets_for(scenario))
    return _hub_token(os.environ) if token is None else token


def _hub_token(host: Mapping[str, str]) -> str | None:
    if token := host.get("HF_TOKEN") or host.get("HUGGING_FACE_HUB_TOKEN"):
        return token
    caches = host.get("XDG_CACHE_HOME", "~/.cache")
    file = host.get("HF_TOKEN_PATH") or Path(host.get("HF_HOME", f"{caches}/huggingface"), "token")
    with suppress(OSError, ValueError, RuntimeError):
        return Path(file).expanduser().read_text().strip()
    return None
