"""The HTTP calls by which vLLM is asked to take a step, and to say what state it is in."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from harness.scenario import steps
from harness.scenario.steps import Step

WEIGHT_CHECKER = "/weight_checker"


class Call(NamedTuple):
    """A POST request."""

    path: str
    params: dict[str, str] | None = None
    json: dict[str, Any] | None = None


def call_for(step: Step, paths: Mapping[str, str]) -> Call:
    """`paths` has the path for vLLM of each companion, by its key."""
    match step.name:
        case steps.PAUSE:
            return Call("/pause", {"mode": str(step.value)})
        case steps.RESUME:
            return Call("/resume")
        case steps.SLEEP:
            return Call("/sleep", {"level": str(step.value)})
        case steps.WAKE_UP:
            return Call("/wake_up", {"tags": str(step.value)} if step.value else None)
        case steps.RESET_WEIGHTS:
            return Call(WEIGHT_CHECKER, json={"action": "reset"})
        case steps.RELOAD_WEIGHTS:
            return Call("/collective_rpc", json={"method": "reload_weights"})
        case steps.RESET_PREFIX_CACHE:
            # Without preempting the running requests, a busy server resets nothing.
            return Call("/reset_prefix_cache", {"reset_running_requests": "true"})
    if files := step.companion:
        path = paths.get(files.key, files.source)
        return Call("/v1/load_lora_adapter", json={"lora_name": files.name, "lora_path": path})
    return Call("/v1/unload_lora_adapter", json={"lora_name": step.adapter})


def state_shown_after(step: Step) -> str | None:
    """Names the endpoint, and the key in its answer, that tells whether the step has held."""
    if step.name in (steps.PAUSE, steps.RESUME):
        return "is_paused"
    return "is_sleeping" if step.name in (steps.SLEEP, steps.WAKE_UP) else None
