"""From a scenario and what a running server says of itself to a plan, which has no nodes."""

import os
import secrets
import signal
from dataclasses import replace
from typing import NamedTuple

from harness.core.compat.flags import speculates
from harness.core.compat.versions import Feature, has, in_range
from harness.core.errors import CannotRunHere, MachineError
from harness.core.plan import Plan, Readiness, Service
from harness.core.server_url import UNKNOWN, ServerUrl
from harness.core.target import Target
from harness.core.text import counted, shorten
from harness.run.environment import api_key_for
from harness.run.requirements import can_pin_engine
from harness.run.running_server.client import ServedModel, ServerFacts
from harness.run.running_server.scope import Scope
from harness.scenario.cases import Case
from harness.scenario.consistency import model_folder
from harness.scenario.schema import Scenario
from harness.scenario.sections import Model
from harness.scenario.settings import Settings
from harness.targets.models import ReadyModel


class ServerPlan(NamedTuple):
    """A case fitted to the server that it will meet."""

    scope: Scope
    plan: Plan
    model: ReadyModel
    context: int | None
    device: str


def key_for(scenario: Scenario | None) -> str | None:
    """Prefers VLLM_API_KEY, since a scenario's own key may be meant for its launches."""
    keyless = Scenario(model=Model(name="any"))
    if scenario and not os.environ.get("VLLM_API_KEY"):
        # Its other secrets are for a launch, and need not be set.
        args = {name: value for name, value in scenario.flags.items() if name == "api-key"}
        env = {name: value for name, value in scenario.env.items() if name == "VLLM_API_KEY"}
        keyless = keyless.model_copy(update={"args": args, "env": env})
    return api_key_for(keyless, os.environ)


def plan_for(scope: Scope, facts: ServerFacts, settings: Settings, url: ServerUrl) -> ServerPlan:
    """Raises CannotRunHere for what `requires` rules out, and MachineError for a missing model."""
    case, left_out, version = scope.case, dict(scope.left_out), facts.version
    device = settings.device or ("cpu" if "cpu" in version.partition("+")[2] else UNKNOWN)
    _require(case.scenario, device, version)
    served, own, is_own = _choose_model(case, facts.models, settings.tiny)
    stand_ins = [f"server: {url.base} was already running, so this is no full run"]
    if not is_own:
        stand_ins.append(f"model: the server's {served.root}, not known to be {own.name}")
        left_out["the scenario's model"] = f"the server has {served.root}"
    elif own != case.scenario.model:
        stand_ins.append(f"model: {own.name}, not {case.scenario.model.name}")
    is_dummy = own.has_dummy_weights or case.scenario.flags.get("load-format") == "dummy"
    overrides: list[str] = []
    scenario = _with_engines(case.scenario, facts.engines, overrides)
    scenario = _checkable(scenario, version, is_dummy, left_out)
    checks_drafts = speculates(scenario.flags) and bool(facts.engines) and not is_dummy
    checks_drafts &= has(version, Feature.DRAFT_COUNTERS)
    if speculates(scenario.flags) and not checks_drafts:
        left_out["speculation"] = "it takes real weights, and one server's counters"
    # Only lm-eval and a command's {tokenizer} read it, and they take a hub id too.
    folder = str(model_folder(own, case.file.parent) or own.name)
    folder = folder if is_own and not own.is_tiny else served.root
    plan = Plan(
        services=[Service([], 0, Readiness.HTTP, signal.SIGTERM, signals_group=False)],
        mode=UNKNOWN,
        served_name=served.name,
        model_names=[served.name, *_adapters(scenario, facts.models)],
        model_folder=folder,
        # The relay adds the URL's password, so not every user of this host may go through it.
        api_key=secrets.token_hex(16) if url.login else key_for(scenario),
        can_pin_engine=can_pin_engine(scenario, version),
        can_salt=has(version, Feature.CACHE_SALT),
        checks_drafts=checks_drafts,
        sends_probes=bool(scenario.outputs and scenario.outputs.under_load != "off")
        and not is_dummy,
        overrides=overrides,
        stand_ins=stand_ins,
    )
    name = own.name if is_own else served.root
    model = ReadyModel(name, folder, is_dummy, must_accept_drafts=checks_drafts)
    scope = Scope(replace(case, scenario=scenario), left_out)
    return ServerPlan(scope, plan, model, served.context, device)


def _require(scenario: Scenario, device: str, version: str) -> None:
    requires, is_known = scenario.requires, version != Target.UNKNOWN_VERSION
    if requires.versions and is_known and not in_range(version, requires.versions):
        raise CannotRunHere(f"requires vLLM {requires.versions}, not {version}")
    if device != UNKNOWN and requires.device not in (None, device):
        raise CannotRunHere(f"requires the {requires.device} device")
    has_one_rank = any(load.pattern == "one_rank" for load in scenario.load)
    if has_one_rank and not has(version, Feature.DP_RANK_HEADER):
        raise CannotRunHere(f"vLLM {version} has no {Feature.DP_RANK_HEADER.label}")


def _choose_model(
    case: Case, models: list[ServedModel], tiny: bool
) -> tuple[ServedModel, Model, bool]:
    """Gives the server's model to ask, the scenario's for it, and whether they are the same."""
    scenario, bases = case.scenario, [model for model in models if not model.is_adapter]
    names = scenario.flags.get("served-model-name")
    named = [m for m in bases if m.name in map(str, names if isinstance(names, list) else [names])]
    for own in filter(None, (scenario.model, scenario.stand_in)):
        for served in named or bases:
            if _is_same(own, served):
                return served, own, True
    if not named and len({model.root for model in bases}) > 1:
        listed = shorten(", ".join(model.name for model in bases), 300)
        raise MachineError(
            f"the server has several models, and none is {scenario.model.name}: {listed}; "
            "name one as `model`, or as `served-model-name` under `args`"
        )
    return (named or bases)[0], (tiny and scenario.stand_in) or scenario.model, False


def _is_same(own: Model, served: ServedModel) -> bool:
    """A server often has its model in a folder, which is named after it."""
    name, folders = own.name.rstrip("/").lower(), served.root.lower().split("/")
    if name in (served.name.lower(), served.root.rstrip("/").lower()):
        return True
    if own.is_tiny:
        return folders[-1].startswith(name)
    in_hub_cache = f"models--{name.replace('/', '--')}" in folders
    is_hub_id = "/" in served.root and not served.root.startswith(("/", "."))
    last = [folder for folder in folders if folder][-1:]
    return in_hub_cache or (not is_hub_id and last == [name.rpartition("/")[2]])


def _with_engines(scenario: Scenario, engines: list[int], overrides: list[str]) -> Scenario:
    """A scenario that gives no DP size is for all engines that the server has."""
    count, parallel = len(engines), scenario.parallel
    if "dp" in parallel.model_fields_set or count < 2 or engines != [*range(count)]:
        return scenario
    overrides.append(f"dp={count}, since the server has {counted(count, 'DP engine')}")
    return scenario.model_copy(update={"parallel": parallel.model_copy(update={"dp": count})})


def _checkable(
    scenario: Scenario, version: str, is_dummy: bool, left_out: dict[str, str]
) -> Scenario:
    changes: dict[str, object] = {}
    if version == Target.UNKNOWN_VERSION:  # an excuse covers only the versions that it names
        changes["known_failure"] = [one for one in scenario.known_failure if not one.versions]
        left_out["the version"] = "/version does not give it"
    if is_dummy and any(kind.features for load in scenario.load for kind in load.mix):
        raise CannotRunHere("its model has dummy weights, so its mix cannot be checked")
    if is_dummy and scenario.accuracy:
        changes["accuracy"], left_out["accuracy"] = None, "the scenario has dummy weights"
    if is_dummy and scenario.outputs and scenario.outputs.under_load != "off":
        changes["outputs"] = scenario.outputs.model_copy(update={"under_load": "off"})
        left_out["outputs under load"] = "the scenario has dummy weights"
    return scenario.model_copy(update=changes)


def _adapters(scenario: Scenario, models: list[ServedModel]) -> list[str]:
    served = [model.name for model in models if model.is_adapter]
    for kind in (kind for load in scenario.load for kind in load.mix):
        if kind.adapter and kind.adapter not in (model.name for model in models):
            has_only = shorten(", ".join(served), 300) or "none"
            raise MachineError(f"the server has no adapter {kind.adapter}; it has {has_only}")
    asked = (kind.adapter for load in scenario.load for kind in load.mix if kind.adapter)
    return list(dict.fromkeys([*served, *asked]))
