"""How vLLM hands a prompt's KV cache from a prefiller to a decoder."""

from collections.abc import Mapping
from typing import Any

from harness.core.compat.versions import Feature, has
from harness.core.topology import DECODE, PREFILL

TRANSFER_FLAG = "kv-transfer-config"
NIXL = "NixlConnector"
KV_ROLES = {PREFILL: "kv_producer", DECODE: "kv_consumer"}

SIDE_CHANNEL_HOST = "VLLM_NIXL_SIDE_CHANNEL_HOST"
SIDE_CHANNEL_PORT = "VLLM_NIXL_SIDE_CHANNEL_PORT"  # each DP engine adds its rank
ABORT_TIMEOUT = "VLLM_NIXL_ABORT_REQUEST_TIMEOUT"  # the lease of releases without heartbeats
DEFAULT_LEASE, _DEFAULT_ABORT_TIMEOUT = 30, 480

# The `source` labels of the counter of prompt tokens.
TRANSFERRED, CACHED, COMPUTED = "external_kv_transfer", "local_cache_hit", "local_compute"

_FOR_A_PREFILLER = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}


def uses_nixl(config: Mapping[str, Any]) -> bool:
    """Whether a connector's configuration has NIXL, alone or within a MultiConnector."""
    return "Nixl" in str(config)


def lease_of(config: Mapping[str, Any], env: Mapping[str, str], version: str) -> float | None:
    """Gives the seconds for which a server keeps blocks that nobody fetches, if that is known."""
    extra = config.get("kv_connector_extra_config") or {}
    if config.get("kv_connector") != NIXL or extra.get("bidirectional_kv_xfer"):
        return None
    if has(version, Feature.KV_LEASE):
        seconds = extra.get("kv_lease_duration", DEFAULT_LEASE)
    else:
        seconds = env.get(ABORT_TIMEOUT, _DEFAULT_ABORT_TIMEOUT)
    return float(seconds) if str(seconds).replace(".", "", 1).isdecimal() else None


def for_prefiller(body: Mapping[str, Any]) -> dict[str, Any]:
    """Turns a request into its first step, which computes the prompt and keeps its blocks."""
    kept = {k: v for k, v in body.items() if k not in ("stream_options", "min_tokens")}
    lengths = dict.fromkeys({"max_tokens", *({"max_completion_tokens"} & kept.keys())}, 1)
    return kept | lengths | {"stream": False, "kv_transfer_params": _FOR_A_PREFILLER}
