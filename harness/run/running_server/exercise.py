"""One case against the server at --url: what `Launcher.deploy` is to a launch."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import asdict
from typing import cast

from harness.analysis.checks.running_server import detector_of_logs
from harness.analysis.logs.rules import RuleBook
from harness.backends.local import LocalRuntime
from harness.core.compat.markers import tokens_metric
from harness.core.recording.format import EventKind, Manifest, ModelFields
from harness.core.server_url import ServerUrl
from harness.core.text import progress
from harness.run import manifest
from harness.run.accuracy import Evaluation, TaskChecker
from harness.run.interrupts import run_then_clean_up
from harness.run.launcher import OpenRecording
from harness.run.load.command import require_programs
from harness.run.running_server.client import ServerClient, ServerFacts
from harness.run.running_server.logs import ServerLogs, names_of_logs
from harness.run.running_server.planning import ServerPlan, key_for, plan_for
from harness.run.running_server.scope import scope_of
from harness.run.running_server.stages import RunningServer, RunningServerStages
from harness.run.stages import ExternalClient
from harness.scenario.cases import Case
from harness.scenario.schema import Scenario
from harness.scenario.settings import Settings


def look_at(url: ServerUrl, scenario: Scenario | None = None) -> tuple[ServerFacts, str | None]:
    """Gives what the server says of itself, and why its counters are of no use, if they are not."""

    async def look() -> tuple[ServerFacts, str | None]:
        async with _client_for(url, scenario) as client:
            return await client.look(), client.doubt

    return asyncio.run(look())


def exercise(
    case: Case,
    settings: Settings,
    rules: RuleBook,
    launch: OpenRecording,
    external_client: ExternalClient | None,
) -> None:
    """Sends the case's requests and records what comes of them. The server stays as it is."""
    assert settings.url
    url, scope, recorder = ServerUrl.parse(settings.url), scope_of(case), launch.recorder
    recorder.masker = recorder.masker.with_more(url.secrets)
    require_programs(scope.case)
    if scope.case.scenario.accuracy:  # which can take minutes, so the server is asked again
        fitted = plan_for(scope, look_at(url, scope.case.scenario)[0], settings, url)
        if accuracy := fitted.scope.case.scenario.accuracy:
            TaskChecker().require_usable(Evaluation(case, accuracy, fitted.model.folder, {}))
    to_close = AsyncExitStack()

    async def work() -> None:
        client = await to_close.enter_async_context(_client_for(url, scope.case.scenario))
        facts = await client.look()
        fitted = plan_for(scope, facts, settings, url)
        own, timeouts = fitted.scope.case, case.scenario.timeouts
        client.context, client.longest_wait = fitted.context, max(timeouts.startup, timeouts.stall)
        described = _describe(launch.manifest, fitted, facts, settings)
        recorder.write_manifest(described)
        recorder.event(EventKind.PLACED)
        progress(f"Testing {case.id} at {url.base}, vLLM {facts.version}; logs: {recorder.folder}")
        server = RunningServer(
            fitted.plan, detector_of_logs(described, rules), LocalRuntime(), recorder
        )
        server.log_limit = int(settings.log_limit)
        to_close.push_async_callback(server.close)
        logs = ServerLogs(settings, rules, server.hear, server.give_up)
        to_close.push_async_callback(logs.close)
        stages = RunningServerStages(server, own, client, logs)
        stages.external_client = external_client
        await stages.run()

    run_then_clean_up(work, to_close.aclose)


def _client_for(url: ServerUrl, scenario: Scenario | None) -> ServerClient:
    metric = tokens_metric(scenario.pooling_api if scenario else None)
    return ServerClient(url, None if url.login else key_for(scenario), metric)


def _describe(
    described: Manifest, fitted: ServerPlan, facts: ServerFacts, settings: Settings
) -> Manifest:
    scenario, plan = fitted.scope.case.scenario, fitted.plan
    return described | {
        "scenario": scenario.model_dump(mode="json"),
        "topology": manifest.describe_topology(scenario.parallel.topology),
        "device": fitted.device,
        "target": {
            "spec": described["url"],
            "version": facts.version,
            "python": "",
            "executable": "",
        },
        "runtime": "url",
        "mode": plan.mode,
        "model": cast(ModelFields, asdict(fitted.model)),
        "gpus": [],
        "nodes": [],
        "overrides": plan.overrides,
        "stand_ins": plan.stand_ins,
        "running_server": {
            "engines": facts.engines,
            "was_busy": facts.is_busy,
            "logs": names_of_logs(settings),
            "left_out": fitted.scope.left_out,
        },
    }
