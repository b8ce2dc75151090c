"""The further launches that a case can need: a restart, a reference, and those for evidence."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from harness.core.compat.flags import MULTI_RANK_FLAGS, canonical_flag, sets_graph_mode
from harness.core.recording.format import BLOCKING, REFERENCE, RESTART
from harness.core.topology import DECODE
from harness.run.evidence.instruments import DUMPS_ON
from harness.scenario.cases import Case
from harness.scenario.load import CaseLimits
from harness.scenario.roles import is_transfer_flag
from harness.scenario.schema import Parallel, Scenario
from harness.scenario.sections import EAGER, ONE_RANK, ONE_SERVER, Requires, Shutdown


class ExtraLaunch(NamedTuple):
    """A further launch of a case, as a changed copy of it."""

    case: Case
    vllm: str | None = None  # where it is not the run's own


def parts_of(case: Case) -> dict[str, ExtraLaunch]:
    """Gives the restart and the reference that the scenario asks for, by folder name."""
    scenario, parts = case.scenario, {}
    if scenario.shutdown.restart:
        parts[RESTART] = ExtraLaunch(_with_plain_end(case, RESTART))
    if scenario.reference:
        parts[REFERENCE] = _reference(case, scenario.reference)
    return parts


def rerun_of(case: Case, name: str) -> Case:
    """Gives the case with core dumps or blocking launches, to name a faulting kernel.

    It ends as the original does, since the fault may come with the stop.
    """
    scenario = case.scenario
    changes: dict[str, Any] = {"env": scenario.env | {DUMPS_ON: "1"}}
    if name == BLOCKING:  # a graph is launched as a whole, so only eager mode shows the kernel
        changes = {"env": scenario.env | {DUMPS_ON: "0", "CUDA_LAUNCH_BLOCKING": "1"}}
        changes |= _eager(case) if any(one.scenario.mode for one in case.by_role) else {}
    return _changed(case, name, changes | {"known_failure": []})


def without_env(case: Case, name: str) -> Case:
    """Gives the case for a plain all-reduce."""
    return _changed(case, name, {"env": {}})


def without_roles(scenario: Scenario, role: str = DECODE) -> Scenario:
    """Gives one plain server: that of a role, without its connector."""
    server = scenario.of_role(role)
    args = {name: value for name, value in server.args.items() if not is_transfer_flag(name)}
    return server.model_copy(update={"args": args})


def _eager(case: Case) -> dict[str, Any]:
    def without_graphs(args: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in args.items() if not sets_graph_mode(canonical_flag(k), v)}

    changes = {"mode": "eager", "args": without_graphs(case.scenario.args)}
    if not (roles := case.scenario.roles):
        return changes
    eager = {
        name: role.model_copy(
            update={"mode": None, "args": role.args and without_graphs(role.args)}
        )
        for name, role in roles
    }
    return changes | {"roles": roles.model_copy(update=eager)}


def _reference(case: Case, reference: str) -> ExtraLaunch:
    """Gives the launch whose outputs and score the case's are compared with."""
    scenario, vllm = case.scenario, None
    requires = scenario.requires.model_dump(exclude_none=True, exclude={"versions", "gpus"})
    changes: dict[str, Any] = {"requires": Requires(**requires), "known_failure": []}
    if scenario.roles and reference in (ONE_RANK, ONE_SERVER):
        scenario = without_roles(scenario)
        case = replace(case, scenario=scenario)
    args = [(name, canonical_flag(name), value) for name, value in scenario.args.items()]
    if reference == ONE_RANK:
        kept = {n: v for n, flag, v in args if flag.partition(".")[0] not in MULTI_RANK_FLAGS}
        changes |= {"parallel": Parallel(), "nodes": 1, "args": kept}
    elif reference == EAGER:
        changes |= _eager(case)
    elif reference.startswith("python:"):
        vllm = f"python:{case.file.parent / Path(reference.removeprefix('python:')).expanduser()}"
    elif reference != ONE_SERVER:
        vllm = reference
    if scenario.outputs:
        quiet = scenario.outputs.model_copy(update={"under_load": "off"})
        outputs = quiet if quiet.reference else None  # else it is there for the score alone
        case = replace(case, scenario=scenario.model_copy(update={"outputs": outputs}))
    changes["limits"] = CaseLimits()
    changes["load"] = [scenario.load[0].plain(requests=1, prompt_tokens=2, output_tokens=2)]
    if scenario.accuracy and scenario.accuracy.reference:
        changes["accuracy"] = scenario.accuracy.without_bounds()
    return ExtraLaunch(_with_plain_end(case, REFERENCE, **changes), vllm)


def _with_plain_end(case: Case, name: str, **changes: Any) -> Case:
    """Gives the case with the default shutdown, no fault and no further parts."""
    scenario = case.scenario
    outputs = scenario.outputs and scenario.outputs.model_copy(update={"reference": None})
    changes |= {"shutdown": Shutdown(), "fault": None, "outputs": outputs}
    return _changed(case, name, {"accuracy": None} | changes)


def _changed(case: Case, name: str, changes: dict[str, Any]) -> Case:
    return replace(
        case,
        id=f"{case.id} ({name})",
        scenario=case.scenario.model_copy(update=changes),
        further_loads=(),
    )
