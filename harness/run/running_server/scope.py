"""What is left of a scenario when the server may be neither signalled, changed nor launched."""

from dataclasses import replace
from typing import Any, NamedTuple

from harness.core.errors import CannotRunHere
from harness.scenario.cases import Case
from harness.scenario.load import CaseLimits, Load
from harness.scenario.schema import Parallel, Scenario
from harness.scenario.sections import Shutdown
from harness.scenario.step_needs import adapters_of_steps

_CHANGES = "it would change the server"
_LAUNCHES = "it would launch a server"
_SIGNALS = "it would signal the server"


class Scope(NamedTuple):
    """A case as it runs with --url, and why each of its other parts does not."""

    case: Case
    left_out: dict[str, str]


def scope_of(case: Case) -> Scope:
    """Raises CannotRunHere if nothing of the case can be done with requests alone."""
    whole = case.scenario
    if whole.entrypoint != "serve":
        raise CannotRunHere(f"the entrypoint {whole.entrypoint} has no server that --url can name")
    left_out: dict[str, str] = {}
    scenario = _as_one_endpoint(whole, left_out)
    changes: dict[str, Any] = {"fault": None, "shutdown": Shutdown(), "limits": CaseLimits()}
    changes["load"] = _loads(whole, scenario.parallel.dp == whole.parallel.dp, left_out)
    if not changes["load"]:
        name, reason = next(item for item in left_out.items() if item[0].endswith(" load"))
        raise CannotRunHere(f"--url cannot send {name}: {reason}")
    if whole.outputs:
        changes["outputs"] = whole.outputs.model_copy(update={"reference": None})
    if whole.accuracy:
        changes["accuracy"] = whole.accuracy.without_reference()
    has_growth = whole.limits.memory_growth or any(x.limits.memory_growth for x in whole.load)
    for name, reason, is_asked in (
        ("the steps", "they would change the server", whole.steps),
        ("the fault", _SIGNALS, whole.fault),
        ("the restart", _SIGNALS, whole.shutdown.restart),
        ("the comparison with the reference", _LAUNCHES, whole.reference),
        ("memory_growth", "the server's processes and GPUs are out of sight", has_growth),
    ):
        if is_asked:
            left_out[name] = reason
    if whole.accuracy and whole.accuracy.reference and not whole.accuracy.min_score:
        changes["accuracy"], left_out["accuracy"] = None, "its only bound is the reference"
    return Scope(replace(case, scenario=scenario.model_copy(update=changes)), left_out)


def _as_one_endpoint(scenario: Scenario, left_out: dict[str, str]) -> Scenario:
    """With several API servers, the URL is their router's, which hides the engines."""
    if not (scenario.roles or scenario.parallel.load_balancing != "internal"):
        return scenario
    name = "the KV transfers" if scenario.roles else "the load balancing"
    left_out[name] = "one URL does not reach each of the scenario's servers"
    own = scenario.for_clients
    parallel = Parallel(tp=own.parallel.tp, pp=own.parallel.pp)
    return own.model_copy(update={"roles": None, "router": None, "nodes": 1, "parallel": parallel})


def _loads(scenario: Scenario, has_engines: bool, left_out: dict[str, str]) -> list[Load]:
    loaded = {adapter.name for adapter in adapters_of_steps(scenario)}
    kept = []
    for load in scenario.load:
        name = f"the {load.pattern} load"
        if load.pattern == "offload":
            left_out[name] = "it resets the prefix cache"
        elif any(kind.adapter in loaded for kind in load.mix):
            left_out[name] = f"a step has to load its adapter, and {_CHANGES}"
        elif load.pattern == "one_rank" and not has_engines:
            left_out[name] = "a router chooses the DP engine"
        else:
            limits = load.limits.model_copy(update={"memory_growth": None})
            kept.append(load.model_copy(update={"before": [], "during": [], "limits": limits}))
    return kept
