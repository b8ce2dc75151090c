"""Sending a case's load, pattern by pattern, and recording what comes of it."""

from __future__ import annotations

import asyncio
import json
import re
import tempfile
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from harness.analysis.checks.accuracy import lm_eval_failure
from harness.analysis.checks.offloading import why_not_compared
from harness.analysis.checks.requests import command_failure, request_failure
from harness.backends.agent.supervisor.loopback import LOOPBACK
from harness.core.cache import digest
from harness.core.compat.flags import canonical_flag
from harness.core.compat.markers import (
    ACCEPTED_TOKENS_METRIC,
    CORRUPTED_REQUESTS,
    DRAFTED_TOKENS_METRIC,
    RUNNING_REQUESTS_METRIC,
    tokens_metric,
)
from harness.core.errors import MachineError
from harness.core.kinds import Kind
from harness.core.recording.format import (
    ACCURACY_LOG,
    MANIFEST,
    EventKind,
    Manifest,
    PatternCounts,
    RequestEvent,
    RequestLabels,
    read_manifest,
)
from harness.core.response import Response, has_tokens_without_text, lacks_tokens, may_have_text
from harness.core.text import progress
from harness.run.accuracy import Evaluation, result_in
from harness.run.deployment import Deployment
from harness.run.idle import IdleWatch
from harness.run.load.command import ClientCommand
from harness.run.load.counters import Counters
from harness.run.load.figures import figures_in
from harness.run.load.patterns import (
    PatternContext,
    batches,
    context_of,
    engines_to_pin,
    for_offloading,
    for_outputs,
    predictable,
    probe,
    with_token_lists,
)
from harness.run.load.probes import Probe, Probes
from harness.run.load.sender import cancel, send_batch
from harness.run.offloading import Offloader
from harness.run.pooled_outputs import PooledOutputs, PooledProbes
from harness.run.probing import Prober
from harness.scenario.accuracy import Accuracy
from harness.scenario.cases import Case
from harness.scenario.load import Load
from harness.scenario.mix import controls_of
from harness.scenario.requests import Batch, Request
from harness.scenario.schema import Scenario
from harness.scenario.sections import Outputs
from harness.targets import lm_eval

if TYPE_CHECKING:
    from harness.run.load.client import Client


_COUNTER_PATIENCE = 5.0
_SLOWEST_WATCH = 5.0
_MOST_RECOUNTS = 8
_FEW_TOKENS = 16  # fewer can all lack text by chance


class Traffic:
    """Sends a case's requests to its server, and records each answer.

    A method that returns a boolean says whether the run may go on.
    """

    def __init__(
        self, deployment: Deployment, client: Client, case: Case, earlier_patterns: int = 0
    ) -> None:
        """`earlier_patterns` counts those of the loads that the server has had already."""
        self._deployment, self._client, self._case = deployment, client, case
        self._earlier = earlier_patterns
        self.in_flight = self._sent = self._tokens = self._most_running = 0
        self._to_recount: list[Request] = []
        self._blank: list[Request] = []  # the load's first streams, while none has had text
        self._blank_tokens = self._failed = self.corrupted = 0
        self._has_text = False
        self._last_progress = 0.0
        self._prober: Prober | None = None
        self._pooled: PooledOutputs | None = None
        self._counters = Counters(
            client, _COUNTER_PATIENCE, tokens_metric(case.scenario.pooling_api)
        )
        self.pins = engines_to_pin(case.scenario.parallel.dp, deployment.plan.can_pin_engine)

    def followed_by(self, load: list[Load]) -> Traffic:
        """Gives the traffic of a further load on the same server."""
        scenario = self._case.scenario
        case = replace(self._case, scenario=scenario.model_copy(update={"load": load}))
        later = Traffic(self._deployment, self._client, case, self._earlier + len(scenario.load))
        later._prober, later._pooled = self._prober, self._pooled
        return later

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self._deployment.client_port}"

    def waiting_since(self) -> float:
        """Gives the time from which a stall counts. With no request open, there is none."""
        return self._last_progress if self.in_flight else self._deployment.now()

    def counter_deadline(self) -> float:
        """Gives the time until which to wait for the metrics, which trail the tokens."""
        return self._deployment.now() + _COUNTER_PATIENCE

    async def send_probes(self, probes: Sequence[Request]) -> bool:
        """Sends the startup requests. After a known failure all are sent, but it is not ready."""
        batch = Batch(probes)
        return (
            await send_batch(batch, lambda p: self._send(p, stage="startup")) and not self._failed
        )

    async def watch_others(self, work: Awaitable[bool]) -> None:
        """Follows the server's progress by its metrics while another program sends requests."""
        await self._watched(work, is_external=True)
        self.in_flight = 0

    async def send_load(self) -> bool:
        loads, budget = self._case.scenario.load, self._case.load_seconds
        idle = IdleWatch(self._deployment, self._client, self._case.scenario)
        await idle.note_start()
        if not await self._probe_idle_server():
            return False
        began = self._deployment.now()
        share = 0.5 if self._prober or self._pooled else 1  # with probes it is sent twice
        for index, load in enumerate(loads):
            if budget and index and self._deployment.now() - began > budget * share:
                self._deployment.record(EventKind.LOAD_CUT, patterns=index)
                loads = loads[:index]
                break
            if len(loads) > 1 and not budget:
                progress(f"  load {index + 1} of {len(loads)}: {load.pattern}")
            work = (self._run_command if load.command else self._send_pattern)(index, load)
            if not load.is_streamed:
                work = self._watched(work, is_external=bool(load.command))
            if not await work:
                return False
            self.in_flight = 0
        # After the load, so that whatever it has corrupted shows, and its figures stay its own.
        if not (await self._ask_for_outputs(loads) and await self._control()):
            return False
        if not await self._probe_under(loads):
            return False
        if accuracy := self._case.scenario.accuracy:
            if not await self._watched(self._score(accuracy), is_external=True):
                return False
            self.in_flight = 0
        if not self._has_text and self._blank_tokens >= _FEW_TOKENS:
            self._to_recount = self._to_recount or self._blank
        if not await self._speculate():
            return False
        if self._to_recount and not await self._watched(self._recount()):
            return False
        self.corrupted = sum((await self._client.by_engine(CORRUPTED_REQUESTS)).values())
        return await idle.record_end(self._step_engines)

    async def _step_engines(self) -> bool:
        probes = (probe(self._case.scenario.load, engine) for engine in self.pins)
        return await self._send_all([(request, {"stage": "gauges"}) for request in probes])

    def _may_go_on(self, result: Response) -> bool:
        return result.error is None or self._is_known(request_failure(result.fields))

    def _is_known(self, message: str | None) -> bool:
        return is_known_failure(message, self._case.scenario, self._deployment.recorder.folder)

    async def _recount(self) -> bool:
        """Asks again for answers that were all but empty, since healthy tokens can lack text.

        The load itself asks for no token ids, which would take vLLM off its usual path.
        """
        for request in list(self._to_recount):
            for asked in with_token_lists(request):
                result = await self._complete(asked)
                if result.received and result.received["listed"]:
                    break
            fields = result.fields
            self._deployment.record(
                EventKind.REQUEST, stage="recount", engine=request.engine, **fields
            )
            if not self._may_go_on(result):
                return False
            if has_tokens_without_text(fields):
                break
        return True

    async def _ask_for_outputs(self, loads: Sequence[Load]) -> bool:
        outputs = self._case.scenario.outputs
        if self._pooled:
            return await self._watched(self._pool_after_load(self._pooled, loads))
        return await self._send_all(for_outputs(outputs, self.pins) if outputs else [])

    async def _probe_idle_server(self) -> bool:
        """Gets the probes' right answers, before any load can have corrupted the server."""
        outputs, plan = self._case.scenario.outputs, self._deployment.plan
        if outputs and self._case.scenario.pooling_api:
            return await self._pool_before_load(outputs)
        if self._prober or not (outputs and plan.sends_probes):
            return True
        probes = Probes(outputs, self.pins, await self._client.longest_context(), plan.can_salt)
        self._prober = Prober(self._deployment, self._client, probes, outputs.tolerance)
        progress("  asking the idle server for the probes' answers")
        return await self._prober.when_idle(self._answer_to)

    async def _probe_under(self, loads: Sequence[Load]) -> bool:
        """Sends each of the harness's own patterns again, with probes among its requests."""
        for index, load in enumerate(loads):
            if not self._prober or load.command or load in loads[:index]:
                continue
            context, self._sent = await self._context(index, load), 0
            work = self._prober.within(self._answer_to, load, context, self._earlier + index)
            if not await (work if load.stream else self._watched(work)):
                return False
        return True

    async def _pool_before_load(self, outputs: Outputs) -> bool:
        if self._pooled:
            return True
        probes = PooledProbes(self._case.scenario, outputs, await self._client.longest_context())
        self._pooled = PooledOutputs(probes, outputs, self._counters)
        return await self._pooled.before_load(self._response_to)

    async def _pool_after_load(self, pooled: PooledOutputs, loads: Sequence[Load]) -> bool:
        again = {
            self._earlier + index: (load, await self._context(index, load))
            for index, load in enumerate(loads if self._deployment.plan.sends_probes else ())
            if not (load.command or load in loads[:index])
        }
        record = self._deployment.record
        return await pooled.after_load(
            self._response_to, again, lambda fields: record(EventKind.POOLED_OUTPUTS, **fields)
        )

    async def _response_to(self, request: Request, labels: RequestLabels) -> Response | None:
        result = await self._complete(request)
        self._deployment.record(EventKind.REQUEST, **labels, engine=None, **result.fields)
        return result if self._may_go_on(result) else None

    async def _control(self) -> bool:
        """Sends the control requests, which show that each feature in the mix takes effect."""
        for number, control in enumerate(controls_of(self._case.scenario.load)):
            own: RequestLabels = {"stage": "control", "control": number}
            asked = [
                (
                    replace(request, engine=engine),
                    own | {"prompt": prompt, "has_input": has_input, "turn": turn},
                )
                for request, prompt, has_input in control.requests(self._case.file.parent)
                for turn, engine in enumerate(self.pins)
            ]
            if not await self._watched(self._send_all(asked)):
                return False
        return True

    async def _speculate(self) -> bool:
        """Sends each engine a predictable request, and records its drafted and accepted tokens."""
        for engine in self.pins if self._deployment.plan.checks_drafts else ():
            result, read = await self._complete(predictable(engine)), self._counters.read
            accepted = await read(ACCEPTED_TOKENS_METRIC, engine, expected=0 if result.error else 1)
            drafted = await read(DRAFTED_TOKENS_METRIC, engine)
            self._deployment.record(
                EventKind.REQUEST,
                stage="speculation",
                engine=engine,
                drafted=drafted,
                accepted=accepted,
                **result.fields,
            )
            if not self._may_go_on(result):
                return False
        return True

    async def _send_all(self, asked: Sequence[tuple[Request, RequestLabels]]) -> bool:
        """Sends the requests at once, each with the labels that its event gets."""
        labels, self._sent = {id(request): own for request, own in asked}, 0
        batch = Batch([request for request, _ in asked])
        return await send_batch(batch, lambda request: self._send(request, **labels[id(request)]))

    async def _send_pattern(self, index: int, load: Load) -> bool:
        context = await self._context(index, load)
        engine = load.dp_rank if load.pattern == "one_rank" else None
        before = 0 if engine is None else await self._counters.generated(engine)
        of_engines = await self._tokens_of_engines() if engine is None else {}
        errors = await self._counters.errors()
        began, self._sent, self._tokens = self._deployment.now(), 0, 0
        labels: RequestLabels = {"stage": "load", "pattern": self._earlier + index}
        if load.pattern == "offload":
            if not await self._offload(load, labels):
                return False
        else:
            for batch in batches(load, context):
                if not await send_batch(batch, lambda request: self._send(request, **labels)):
                    return False
        seconds, tokens = self._deployment.now() - began, self._tokens
        counted: PatternCounts = {"tokens": tokens}
        if engine is not None:
            counted = await self._gain(engine, before, tokens)
        counted |= await self._shares(of_engines, tokens)
        if errors is not None and (later := await self._counters.errors() or 0) > errors:
            counted["errors"] = later - errors
        self._done(index, seconds, {"sent": self._sent, **counted})
        return True

    async def _offload(self, load: Load, labels: RequestLabels) -> bool:
        deployment, pattern = self._deployment, labels["pattern"]
        is_compared = not why_not_compared(read_manifest(deployment.recorder.folder))
        # The name is this launch's own, so a store that outlives it cannot know the prompts.
        seed = f"{deployment.plan.served_name}/{pattern}"

        async def step_engines() -> bool:  # with requests that are not the pattern's
            sent, tokens = self._sent, self._tokens
            may_go_on = await self._step_engines()
            self._sent, self._tokens = sent, tokens
            return may_go_on

        send, stall = partial(self._answer_to, **labels), self._case.scenario.timeouts.stall
        offloader = Offloader(deployment, self._client, pattern, send, step_engines, stall)
        return await offloader.run([for_offloading(load, seed, e, is_compared) for e in self.pins])

    async def _context(self, index: int, load: Load) -> PatternContext:
        context = await self._client.longest_context() if load.pattern == "long_prompts" else 0
        if context is None:
            raise MachineError("long_prompts needs the max_model_len that /v1/models did not give")
        return context_of(self._case, index, self._deployment.plan.can_pin_engine, context)

    async def _send(self, request: Request, **labels: Unpack[RequestLabels]) -> bool:
        return await self._answer_to(request, **labels) is not None

    async def _answer_to(
        self, request: Request, /, **labels: Unpack[RequestLabels]
    ) -> RequestEvent | None:
        """Sends a request and records it. Gives its event, or None if the run may not go on."""
        number, self._sent = self._sent, self._sent + 1
        result = await self._complete(request)
        self._tokens += result.work
        if request.mix is not None:
            labels["mix"] = request.mix
        labels["number"], fields = number, result.fields
        event = self._deployment.record(
            EventKind.REQUEST, **labels, engine=request.engine, **fields
        )
        self._failed += result.error is not None
        if labels["stage"] == "load" and request.stream:
            self._has_text |= may_have_text(fields)
            if not (self._has_text or result.error or result.hung_up):
                self._blank_tokens += result.tokens or 0
                self._blank = [*self._blank, request][:_MOST_RECOUNTS]
        return event if self._may_go_on(result) else None

    async def _complete(self, request: Request) -> Response:
        names = self._deployment.plan.model_names
        asked = request.model or request.body.get("model")  # a replay may name any model
        request = replace(request, model=asked if asked in names else names[0])
        if not self.in_flight:
            self._note_progress()
        self.in_flight += 1
        try:
            result = await self._client.complete(self._salted(request), self._note_progress)
        finally:
            self.in_flight -= 1
        if lacks_tokens(result.fields) and len(self._to_recount) < _MOST_RECOUNTS:
            self._to_recount.append(request)
        is_short = result.finish_reason == "length" and (result.tokens or 0) < result.asked
        if is_short and result.may_stop_early and (context := await self._client.longest_context()):
            model, args = Path(self._deployment.plan.model_folder), self._case.scenario.args
            result.room = answer_room(context, result.prompt_tokens or 0, model, args)
        return result

    def _salted(self, request: Request) -> Request:
        """Keeps an earlier load's prompts from the prefix cache, which would skip their prefill."""
        if not self._earlier or isinstance(request, Probe):
            return request
        salt = digest([request.body.get("cache_salt"), self._earlier])
        return replace(request, body=request.body | {"cache_salt": salt})

    async def _run_command(self, index: int, load: Load) -> bool:
        plan = self._deployment.plan
        port, url = self._deployment.client_port, self.url
        values = {"url": url, "host": LOOPBACK, "port": str(port)}
        values |= {"model": plan.model_names[0], "tokenizer": plan.model_folder}
        with tempfile.TemporaryDirectory() as scratch:
            figures = Path(scratch, "figures.json")
            values["figures"] = str(figures)
            command = ClientCommand(load, self._case.file.parent, values)
            log, pattern = f"load{index}.log", self._earlier + index
            seconds, counted = await self._run_client(command, {}, log, pattern)
            self._done(index, seconds, counted | figures_in(figures))
        if (code := counted["code"]) is None:
            return False
        return code == 0 or self._is_known(command_failure(code, command.last_line))

    async def _score(self, accuracy: Accuracy) -> bool:
        """Has lm-eval score the server. The judge decides what the score is worth."""
        progress(f"  lm-eval: {accuracy.task}, {accuracy.concurrency} requests at once")
        plan, recording = self._deployment.plan, self._deployment.recorder.folder
        companions = read_manifest(recording)["model"].get("companions", {})
        evaluation = Evaluation(self._case, accuracy, plan.model_folder, companions)
        load = Load(command=lm_eval.lm_eval_command(), timeout=accuracy.timeout)
        context = await self._client.longest_context()
        with evaluation.running(model=plan.model_names[0], context=context) as (env, file):
            command = ClientCommand(load, evaluation.folder, {})
            seconds, counted = await self._run_client(command, env, ACCURACY_LOG)
            result = result_in(file)
        self._deployment.record(
            EventKind.ACCURACY, seconds=seconds, lm_eval=lm_eval.VERSION, **counted, **result
        )
        if result.get("request_failed"):
            return self._is_known(lm_eval_failure(result["error"]))
        return counted["code"] == 0

    async def _run_client(
        self,
        command: ClientCommand,
        variables: dict[str, str],
        log: str,
        pattern: int | None = None,
    ) -> tuple[float, PatternCounts]:
        """Runs another program's requests, and gives their seconds and what vLLM counted.

        Probes go beside it only if it is a `pattern` of the load.
        """
        plan, recorder = self._deployment.plan, self._deployment.recorder
        # The user's own key for OpenAI is none of this server's business.
        env = {"OPENAI_BASE_URL": f"{self.url}/v1", "OPENAI_API_KEY": plan.api_key or "none"}
        before, of_engines = await self._counters.settled_total(), await self._tokens_of_engines()
        earlier = await self._counters.responses()
        began, self._most_running = self._deployment.now(), 0
        work = command.run(env | variables, recorder.folder / log, recorder.masker)
        if pattern is not None and self._prober and self._case.scenario.fails_under_load:
            code, own = await self._prober.beside(self._answer_to, work, pattern)
            before, of_engines = before + own, {}  # the probes' tokens are not the command's
        else:
            code = await work
        seconds = self._deployment.now() - began
        counted = await self._gain(None, before, expected=1 if code == 0 else 0)
        counted |= await self._shares(of_engines, counted["tokens"])
        if earlier is not None and (later := await self._counters.responses()):
            counted["responses"] = dict(later - earlier)
        counted |= {"began": round(began, 6), "most_running": self._most_running}
        return round(seconds, 6), {"code": code, "last_line": command.last_line, **counted}

    async def _tokens_of_engines(self) -> dict[int, int]:
        has_several = self._case.scenario.parallel.dp > 1
        return await self._counters.by_engine() if has_several else {}

    async def _shares(self, before: dict[int, int], tokens: int) -> PatternCounts:
        """Gives the event's fields for what each DP engine has generated since `before`."""
        gains = await self._counters.gains(before, tokens) if before else []
        return {"by_engine": gains} if gains else {}

    async def _gain(self, engine: int | None, before: int, expected: int) -> PatternCounts:
        """Gives the event's fields for the tokens that the server has counted since `before`."""
        after = await self._counters.read(self._counters.tokens_metric, engine, before + expected)
        if after is None:
            return {"tokens": 0, "lacks_counter": True}
        return {"tokens": max(0, after - before)}

    def _done(self, index: int, seconds: float, counts: PatternCounts) -> None:
        pattern, seconds = self._earlier + index, round(seconds, 6)
        self._deployment.record(EventKind.PATTERN_DONE, pattern=pattern, seconds=seconds, **counts)

    async def _watched(self, work: Awaitable[bool], is_external: bool = False) -> bool:
        """Runs `work` and takes progress from the metrics, for lack of streams of our own."""
        watcher = asyncio.create_task(self._watch_counters(is_external))
        try:
            return await work
        finally:
            await cancel([watcher])

    async def _watch_counters(self, is_external: bool) -> None:
        most = 0
        while True:
            if (total := await self._counters.generated(None)) > most:
                most = total
                self._note_progress()
            if is_external:
                running = await self._client.by_engine(RUNNING_REQUESTS_METRIC)
                if not self.in_flight:
                    self._note_progress()
                # A server that no longer answers keeps the count that it last gave.
                self.in_flight = sum(running.values()) if running else self.in_flight
                self._most_running = max(self._most_running, self.in_flight)
            await asyncio.sleep(min(self._case.scenario.timeouts.stall / 4, _SLOWEST_WATCH))

    def _note_progress(self) -> None:
        self._last_progress = self._deployment.now()


def answer_room(context: int, prompt_tokens: int, model: Path, args: dict[str, Any]) -> int | None:
    """Gives the most tokens that an answer can have, whatever its request asks for.

    It is None if the scenario gives the server a limit of its own.
    """
    for name, value in args.items():
        flag = canonical_flag(name)
        has_own_file = flag == "generation-config" and value not in ("auto", "vllm")
        if has_own_file or "max_new_tokens" in f"{name} {value}".replace("-", "_"):
            return None
    room = context - prompt_tokens
    try:  # some releases take the model's default for a limit
        return min(room, int(_generation_config(model)["max_new_tokens"]))
    except (OSError, ValueError, LookupError, TypeError):
        return room


def _generation_config(model: Path) -> Any:
    return json.loads((model / "generation_config.json").read_bytes())


def is_known_failure(message: str | None, scenario: Scenario, recording: Path) -> bool:
    """Whether a `known_failure` expects a failed request, by the judge's message for it.

    The run then goes on, so that a known failure hides no other.
    """
    return message is not None and any(
        known.kind is Kind.REQUEST_FAILED
        and re.search(known.message, message)
        and known.applies_to(*_device_and_version(recording))
        for known in scenario.known_failure
    )


@lru_cache(maxsize=1)
def _device_and_version(recording: Path) -> tuple[str, str]:
    manifest: Manifest = json.loads((recording / MANIFEST).read_bytes())
    return manifest["device"], manifest["target"]["version"]
