"""Refusing a case that vLLM is certain to refuse, before it has weights or devices."""

import os
import re

from harness.core.compat.model_config import ModelFiles, mismatches
from harness.core.compat.pooling import api_by_files
from harness.core.compat.versions import NEWEST_CHECKED, OLDEST_CHECKED, in_range
from harness.core.debug import debug
from harness.core.errors import ModelRulesOut
from harness.core.target import Target
from harness.core.target_spec import SpecForm
from harness.run import node_checks
from harness.run.requirements import options_for
from harness.scenario.pooling import wrong_api
from harness.scenario.schema import Scenario
from harness.scenario.sections import TINY_MODELS
from harness.scenario.settings import Settings

_RELEASE = re.compile(r"\d+(\.\d+)+(\.post\d+)?(\+(cpu|cu\d+))?")
_NEAR_CODE = re.compile(r"-packages|vllm|transformers")


def require_fitting_model(
    scenario: Scenario, target: Target, name: str, doubt: str | None, files: ModelFiles
) -> None:
    """Raises ModelRulesOut. It is an error, since a skip would go unnoticed for ever."""
    has_stand_in = name != scenario.model.name
    flags = options_for(target, scenario, has_stand_in).flags
    topology, env = scenario.topology_with(has_stand_in), {**os.environ, **scenario.env}
    causes = list(mismatches(files, topology, flags, env))
    fitting = None if name in TINY_MODELS else api_by_files(files, flags)
    if cause := wrong_api(scenario, fitting, "it"):
        causes.append(cause)
    if not causes:
        return
    if doubt:
        debug(f"{name} is left to vLLM, since {doubt}; by its config.json, {causes[0]}")
        return
    raise ModelRulesOut(
        f"vLLM {target.version} would refuse {name}: {'. Also, '.join(causes)}. "
        "The launch-anyway option leaves this to vLLM"
    )


def reason_to_launch(
    scenario: Scenario, target: Target, settings: Settings, device: str
) -> str | None:
    """Says why vLLM may run a model that its releases refuse, or why its failure is wanted."""
    is_expected = any(one.applies_to(device, target.version) for one in scenario.known_failure)
    # A dry run cannot see what --with would add.
    may_have_plugins = target.vocabulary.plugins or (settings.additions and not target.packages)
    is_known = _RELEASE.fullmatch(target.version) and in_range(
        target.version, f">={OLDEST_CHECKED},<={NEWEST_CHECKED}"
    )
    form = target.spec.partition(":")[0]
    places = (mount.rpartition(":")[2] for mount in scenario.mounts)
    doubts = {
        "launch-anyway is on": settings.launch_anyway,
        "the scenario expects a failure": is_expected or scenario.affected,
        f"{target.version} is no release that the harness has checked": not is_known,
        "this vLLM is patched": target.patches or settings.patch or form == SpecForm.PULL_REQUEST,
        "the image may hold any code": form == SpecForm.IMAGE,
        "a plugin can change any check": may_have_plugins or scenario.plugin_flags,
        "a script can pass any arguments": scenario.script
        or node_checks.container_for(scenario, target).entrypoint,
        "other code may take the place of vLLM's": "PYTHONPATH" in scenario.env
        or any(map(_NEAR_CODE.search, places)),
    }
    return next(filter(doubts.get, doubts), None)
