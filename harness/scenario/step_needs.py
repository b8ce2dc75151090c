"""What a scenario's steps need of its server, and the keys that rule them out."""

from collections.abc import Iterator
from typing import Any

from harness.core.compat.flags import Companion, companions_in
from harness.core.compat.offloading import DEV_MODE
from harness.core.errors import UsageError
from harness.scenario.document import KeyPath
from harness.scenario.schema import Scenario
from harness.scenario.steps import (
    LOAD_ADAPTER,
    RELOAD_WEIGHTS,
    RESET_PREFIX_CACHE,
    SLEEP,
    Step,
)

_OFF = ("0", "false", "")


def flags_for_steps(scenario: Scenario) -> dict[str, Any]:
    steps, flags = scenario.steps, dict[str, Any]()
    if any(step.clears_prefix_cache for step in steps):
        flags["enable-prompt-tokens-details"] = True  # each answer then tells its cache hits
    if any(step.name == SLEEP for step in steps):
        flags["enable-sleep-mode"] = True
    if any(step.adapter for step in steps):
        flags["enable-lora"] = True
        if scenario.parallel.dp > 1:  # vLLM loads no adapter at run time with several
            flags["api-server-count"] = 1
    return flags


def env_for_steps(scenario: Scenario) -> dict[str, str]:
    names = (DEV_MODE, "VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    return {names[bool(step.adapter)]: "1" for step in scenario.steps}


def adapters_of_steps(scenario: Scenario) -> list[Companion]:
    return [*dict.fromkeys(step.companion for step in scenario.steps if step.companion)]


def needs_real_weights(step: Step) -> bool:
    """vLLM cannot reload dummy weights, and an adapter shows no effect on them."""
    return step.name in (RELOAD_WEIGHTS, LOAD_ADAPTER)


def step_conflicts(scenario: Scenario) -> Iterator[tuple[KeyPath, str]]:
    for index, load in enumerate(scenario.load):
        for key, steps in (("before", load.before), ("during", load.during)):
            causes = (_why_not(step, scenario) for step in steps)
            if cause := next(filter(None, causes), None):
                yield ("load", index, key), f"load.{key}: {cause}"
    for flag, value in flags_for_steps(scenario).items():
        is_denied = scenario.flags.get(f"no-{flag}") is True
        if is_denied or scenario.flags.get(flag, value) != value:
            yield ("args", flag), f"args.{flag}: the steps need it to be {value}; remove it"
    for name in env_for_steps(scenario):
        if scenario.env.get(name, "1").lower() in _OFF:
            yield ("env", name), f"env.{name}: the steps need it to be 1; remove it"


def _why_not(step: Step, scenario: Scenario) -> str | None:
    flags = scenario.flags
    if scenario.entrypoint != "serve":
        return "steps need a server; remove them, or the entrypoint"
    if scenario.roles:
        return "what a step does to transfers in flight is not checked; remove them, or `roles`"
    if scenario.pooling_api:
        return "steps are checked by generated tokens, which a pooling model lacks; remove them"
    if scenario.shutdown.when == "startup" and not scenario.shutdown.restart:
        return "a server that is stopped during startup takes no steps; remove them"
    is_dummy = scenario.model.has_dummy_weights or flags.get("load-format") == "dummy"
    if is_dummy and needs_real_weights(step):
        return f"{step.name} needs real weights, and these are dummy ones; use a real model"
    has_no_cache = flags.get("enable-prefix-caching") is False or flags.get(
        "no-enable-prefix-caching"
    )
    if step.name == RESET_PREFIX_CACHE and has_no_cache:
        return "`args` turns the prefix cache off, so there is nothing to reset; remove one"
    if step.name == LOAD_ADAPTER and step.adapter in _names_in_use(scenario):
        return f"the server has a model called {step.adapter} already; choose another name"
    return None


def _names_in_use(scenario: Scenario) -> list[Any]:
    served = scenario.flags.get("served-model-name")
    names: list[Any] = served if isinstance(served, list) else [served]
    try:
        return names + [one.name for one in companions_in(scenario.flags)]
    except UsageError:  # which is reported for `args`
        return names
