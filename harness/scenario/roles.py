"""The `roles` and `router` keys: prefill and decode as separate servers."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from harness.core.compat.flags import canonical_flag
from harness.core.compat.transfer import TRANSFER_FLAG
from harness.scenario.document import merged
from harness.scenario.values import Text, words

VLLM_ROUTER = "vllm-router"
MOST_REPLICAS = 64
# What describes one server. Every other key is the whole case's.
ROLE_KEYS = ("parallel", "nodes", "mode", "args", "plugin_flags", "env", "shm_size")
# What a router's command can have in braces.
ROUTER_VALUES = (
    *("host", "port", "model"),
    *(f"{role}_{what}" for role in ("prefill", "decode") for what in ("urls", "hosts", "ports")),
)


def _router(value: Any) -> Any:
    if isinstance(value, str) and value != VLLM_ROUTER:
        raise ValueError(
            f'write {VLLM_ROUTER}, or a list of words such as [./proxy.py, "{{port}}"]'
        )
    return value if isinstance(value, str) else words(value)


Router = Annotated[
    Literal["vllm-router"] | Annotated[list[Text], Field(min_length=1)], BeforeValidator(_router)
]


def keys_of_role(keys: Mapping[str, Any], role: str) -> dict[str, Any]:
    """Returns the keys of one role's server: the scenario's, with the role's own merged in."""
    own = {key: value for key, value in keys["roles"][role].items() if key in ROLE_KEYS}
    common = {k: v for k, v in keys.items() if k not in ("roles", "router", "fault")}
    result: dict[str, Any] = merged(common, own)
    for section in {"args", "env"} & result.keys():  # null drops an entry
        result[section] = {k: v for k, v in result[section].items() if v is not None}
    return result


def is_transfer_flag(name: str) -> bool:
    return canonical_flag(name).partition(".")[0] == TRANSFER_FLAG


def transfer_config_in(args: Mapping[str, Any]) -> dict[str, Any] | None:
    """Gathers `kv-transfer-config` from all of its spellings. None if it is turned off.

    Raises ValueError if it is no JSON object.
    """
    config: dict[str, Any] = {}
    for name, value in args.items():
        if not is_transfer_flag(name):
            continue
        fields = name.split(".")[1:]
        if value is False and not fields:
            return None
        if isinstance(value, str) and value.lstrip().startswith("{"):
            with suppress(ValueError):
                value = json.loads(value)
        for field in reversed(fields):
            value = {field.replace("-", "_"): value}
        if not isinstance(value, dict):
            raise ValueError("must be a JSON object, or false for no connector")
        config = merged(config, value)
    return config
