"""A scenario as it enters the digests that name a search's journal and a case's history.

Those digests must not change from release to release, or users lose their searches. So keys go by
their names in a scenario file, and a key that is newer than 0.1.0 counts only when it is set.
"""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from harness.scenario.schema import COMMENTARY, Role, Scenario

_MODEL = "name revision weights dtype layers"
# The keys that 0.1.0 put into a digest even at their defaults, by section. Never add to these.
_RELEASED_KEYS = {
    "": "format model stand_in parallel nodes mode entrypoint script placeholder_prompt args env "
    "container mounts load outputs shutdown fault timeouts shm_size seed requires",
    "model": _MODEL,
    "stand_in": _MODEL,
    "parallel": "dp tp pp ep",
    "container": "image entrypoint user ipc",
    "load": "pattern requests prompt_tokens output_tokens api stream sampling limits concurrency "
    "rate duration waves idle dp_rank sizes prefix_tokens file command timeout",
    "load.limits": "ttft itl throughput",
    "load.mix": "weight prompt output_tokens adapter json_schema tools tool_choice image tolerance",
    "load.mix.tools": "name description parameters strict",
    "outputs": "reference tolerance prompts padding tokens",
    "shutdown": "signal to when restart",
    "fault": "kill freeze",
    "timeouts": "startup stall shutdown",
    "requires": "device gpus gpu_memory compute_capability versions",
}


def keys_for_journal(scenario: Scenario) -> dict[str, Any]:
    """Returns all keys that bear on a trial, with their defaults."""
    keys = _keys(scenario, "")
    return {key: value for key, value in keys.items() if key not in COMMENTARY}


def keys_for_history(scenario: Scenario) -> list[Any]:
    """Returns the keys that differ from their defaults, and then the loads with theirs."""
    rest = scenario.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude={"load"})
    return [rest, [_keys(load, "load", exclude_none=True) for load in scenario.load]]


def _keys(section: BaseModel, path: str, exclude_none: bool = False) -> dict[str, Any]:
    dumped = section.model_dump(mode="json", by_alias=True, exclude_none=exclude_none)
    _drop_later_defaults(dumped, section, path)
    return dumped


def _drop_later_defaults(dumped: dict[str, Any], section: BaseModel, path: str) -> None:
    released = _RELEASED_KEYS.get(path, "").split()
    for name, field in type(section).model_fields.items():
        key, value = field.serialization_alias or name, getattr(section, name)
        if key not in released and value == field.get_default(call_default_factory=True):
            dumped.pop(key, None)
        elif key in dumped:
            for inner_dump, inner in _sections_in(dumped[key], value):
                _drop_later_defaults(inner_dump, inner, f"{path}.{key}".removeprefix("."))


def _sections_in(dumped: Any, value: Any) -> Iterator[tuple[dict[str, Any], BaseModel]]:
    """Yields each section that a key's value holds, beside its dump."""
    if isinstance(value, Role):  # a default that it writes out overrides the scenario's value
        return
    if isinstance(value, BaseModel):
        yield dumped, value
    elif isinstance(value, list):
        items = dumped if isinstance(dumped, list) else [dumped]  # a single load has no list
        for pair in zip(items, value, strict=True):
            yield from _sections_in(*pair)
    elif isinstance(value, dict):
        for pair in zip(dumped.values(), value.values(), strict=True):
            yield from _sections_in(*pair)
