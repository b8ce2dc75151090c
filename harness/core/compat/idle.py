"""What the gauges of an idle engine may show. Blocks in the prefix cache count as free."""

from collections.abc import Mapping

from harness.core.compat.flags import canonical_flag
from harness.core.recording.format import EngineGaugeFields

# A connector keeps a finished request's blocks until they are sent or offloaded, or for minutes.
_CONNECTORS = ("kv-transfer-config", "ec-transfer-config", "kv-offloading-size")
_ROUNDING = 1e-9  # far less than one block of any cache


def may_hold_blocks(args: Mapping[str, object]) -> bool:
    has_hisparse = "hisparse" in str(args)  # it adds a connector of its own
    return has_hisparse or any(canonical_flag(name).startswith(_CONNECTORS) for name in args)


def holds_requests(engine: EngineGaugeFields) -> bool:
    return engine["running"] + engine["waiting"] > 0


def holds_blocks(engine: EngineGaugeFields) -> bool:
    return engine["kv_usage"] > engine["kv_usage_before"] + _ROUNDING
