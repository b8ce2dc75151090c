"""The checks of a load's steps: each took effect, and the server's outputs are as before."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from re import Pattern

from harness.analysis.checks.crashes import has_crashed
from harness.analysis.checks.nonsense import has_real_outputs, why_no_real_outputs
from harness.analysis.checks.outputs import has_a_sampler, largest_difference
from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun, not_shown
from harness.analysis.checks.taken_steps import TakenStep, sent_at, taken_steps
from harness.analysis.logs.roster import Process
from harness.core.compat import markers
from harness.core.kinds import Kind
from harness.core.logprobs import has_nan, match, or_rounding, other_text, steps_of
from harness.core.recording.format import EventKind, RequestEvent, StepFields, StepPurpose
from harness.core.text import counted, megabytes
from harness.core.verdict import StepFigures, Verdict
from harness.scenario.sections import Outputs
from harness.scenario.steps import (
    LOAD_ADAPTER,
    PAUSE,
    RELOAD_WEIGHTS,
    RESET_PREFIX_CACHE,
    RESET_WEIGHTS,
    RESUME,
    SLEEP,
    WAKE_UP,
    ServerState,
)

CHANGED_OUTPUTS = "outputs differ from those before the steps"
# Of the weights and the KV cache. Only the first rank of a node logs their sizes.
_SHARE_FREED, _SHARE_FREED_BY_A_STAGE = 0.8, 0.4
_LEAST_FREED = 2 << 20  # bytes; CUDA maps no less
_LEAST_EFFECT = 0.5  # of an adapter, in log-probability, as in a mix
# An abort takes a while to reach the engine. A stream that goes on for both of these outlived it.
_CHUNKS_AFTER_ABORT, _SECONDS_AFTER_ABORT = 64, 0.25


def step_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds steps that failed or had no effect, and outputs that they have changed."""
    found = (problem for _, problem in _StepChecks(run).problems())
    return (problem for problem in found if not (problem.is_unchecked and _is_explored(run)))


def add_steps(verdict: Verdict, run: RecordedRun) -> None:
    """Adds each step's figures, and what could not be shown and does not fail the case."""
    checks = _StepChecks(run)
    verdict.steps = [checks.figures(one, one.end) for one in checks.taken if one.end]
    notes = verdict.evidence_notes
    if _is_explored(run):
        notes += [problem.message for _, problem in checks.problems() if problem.is_unchecked]
    if checks.taken and (why := why_no_real_outputs(run.manifest)):
        notes.append(f"Whether the steps kept the weights is not checked: {why}")
    else:
        notes += [*checks.not_compared(), *checks.unseen_reloads()]
    notes += [f"The run ended in the step {checks.name(s)}" for s in checks.taken if not s.end]


def pattern_with_failed_step(run: RecordedRun, message: str) -> int | None:
    """Returns the pattern among whose steps the failure with this message first showed."""
    problems, what = _StepChecks(run).problems(), message.partition("; ")[0]
    found = (one for one, problem in problems if problem.message.startswith(what))
    return next((one.place["pattern"] for one in found if one), None)


def unchecked(run: RecordedRun) -> Iterator[str]:
    """Names the steps that a known failure kept from being taken, or from being checked."""
    checks, due = _StepChecks(run), [step for load in run.loads for step in load.steps]
    whole = max((n for n, one in enumerate(checks.taken, 1) if checks.has_outputs(one)), default=0)
    if left := due[whole:]:
        yield f"{counted(len(left), 'step')}, from {left[0].name} on"


def _is_explored(run: RecordedRun) -> bool:
    """One of an exploration's many patterns may be over before its steps, which is only a note."""
    return bool(run.manifest.get("load_seconds"))


class _StepChecks:
    """The steps of one run, with the requests that were sent to show what they did."""

    def __init__(self, run: RecordedRun) -> None:
        self._run, self.taken = run, taken_steps(run)
        self._sent: dict[tuple[StepPurpose, int], list[RequestEvent]] = defaultdict(list)
        for request in run.recording.all(EventKind.REQUEST) if self.taken else ():
            if request.fields["stage"] == "step":
                self._sent[request.fields["purpose"], request.fields["steps"]].append(request)
        self._baseline = {_key(a): a for a in self._sent["baseline", 0] if not a.fields["error"]}

    def problems(self) -> Iterator[tuple[TakenStep | None, Problem]]:
        run, has_differed = self._run, False
        for one in self.taken:
            if one.end and (error := one.end.get("error")):
                problem = self._failure(one, "failed", error)
                problem.is_consequence = has_crashed(run)
                yield one, problem
            elif one.end:
                yield from ((one, problem) for problem in self._effects(one, one.end))
            # Outputs that are wrong once stay so, through no fault of the later steps.
            if not has_differed and (changed := self._changed_outputs(one)):
                has_differed = True
                yield one, changed
        if run.load_done < math.inf:
            for left in unchecked(run):
                yield None, Problem(Kind.STEP_FAILED, run.load_done, f"not on record: {left}")

    def name(self, one: TakenStep) -> str:
        return f"`{one.step}` {self._where(one)}"

    def figures(self, one: TakenStep, end: StepFields) -> StepFigures:
        met, version = self._met(one), self._run.version
        return StepFigures(
            step=str(one.step),
            pattern=one.place["pattern"],
            when=one.place["when"],
            seconds=end["seconds"],
            open_requests=len(met),
            aborted=sum(one.has_aborted(r) or one.has_rejected(r, version) for r in met),
            freed=min(self._freed(end).values(), default=None),
        )

    def has_outputs(self, one: TakenStep) -> bool:
        answers = self._after(one, "outputs")
        return bool(answers) and len(answers) >= len(self._baseline)

    def not_compared(self) -> Iterator[str]:
        """Names what the probes miss, since they wait for the end of a pattern with `during`."""
        during = [one for one in self.taken if one.place["when"] == "during" and one.has_worked]
        if any(not one.has_aborted(request) for one in during for request in self._met(one)):
            yield "The text of requests that were open during a step is not compared"
        if any(one.step.name == LOAD_ADAPTER for one in during):
            yield (
                "The base model's answers are not compared while an adapter of `during` is loaded, "
                "as they are with one of `before`"
            )

    def unseen_reloads(self) -> Iterator[str]:
        """A rank that still has its weights can skip a reload without changing any output."""
        holders, state = self._run.roster.holders, ServerState()
        for one in self.taken:
            if one.step.name == RELOAD_WEIGHTS and one.has_worked and state.has_weights:
                logged = self._reloaders(one)
                if unseen := sum(p.local_rank != 0 and p not in logged for p in holders):
                    yield (
                        f"vLLM does not log a reload on {unseen} of {len(holders)} ranks, so a "
                        "skip there is not seen; it would be with reset_weights before the reload"
                    )
            state = one.state

    def _where(self, one: TakenStep) -> str:
        which = f"load {one.place['pattern'] + 1}" if len(self._run.loads) > 1 else "the load"
        return f"{one.place['when']} {which}"

    def _failure(self, one: TakenStep, what: str, how: str) -> Problem:
        """What comes before the semicolon is the signature."""
        message = f"the step {one.step.name} {what}; as {self.name(one)}: {how}"
        return Problem(Kind.STEP_FAILED, one.answered, message)

    def _unchecked(self, one: TakenStep, why: str) -> Problem:
        message = f"the step {self.name(one)} is not checked: {why}"
        return Problem(Kind.MACHINE, one.answered, message, is_machine=True, is_unchecked=True)

    def _after(self, one: TakenStep, purpose: StepPurpose) -> list[RequestEvent]:
        """Returns the answers that came between this step and the next."""
        return [r for r in self._sent[purpose, one.place["number"] + 1] if not r.fields["error"]]

    def _met(self, one: TakenStep) -> list[RequestEvent]:
        requests = self._run.requests_by_pattern.get(one.place["pattern"], [])
        return [*filter(one.meets, requests)] if one.place["when"] == "during" else []

    def _effects(self, one: TakenStep, end: StepFields) -> Iterator[Problem]:
        name = one.step.name
        yield from self._wrong_state(one, end)
        if one.step.stops_generation:
            yield from self._tokens_meanwhile(one)
        if one.step.clears_prefix_cache:
            yield from self._cache_hits(one)
        if name == SLEEP:
            yield from self._memory_kept(one, end)
        if name == RESET_WEIGHTS and not end.get("changed"):
            yield self._failure(one, "has no effect", "every tensor has the checksum that it had")
        if name == RELOAD_WEIGHTS:
            yield from self._no_reload(one)
        if any(status != 404 for status in end.get("statuses", ())):
            how = f"a request for it got HTTP {end['statuses']}, and not 404"
            yield self._failure(one, "left the adapter in use", how)
        yield from self._idle_adapter(one)
        if one.place["when"] == "during" and self._run.load_done < math.inf:
            yield from self._unmet(one)

    def _wrong_state(self, one: TakenStep, end: StepFields) -> Iterator[Problem]:
        name, states = one.step.name, end.get("states", [])
        if name in (PAUSE, RESUME):
            due, words = one.state.is_paused, "paused"
        elif name in (SLEEP, WAKE_UP):
            due, words = bool(one.state.asleep), "asleep"
        else:
            due, words = name == LOAD_ADAPTER, "serving the adapter, by /v1/models"
        if (not due) in states:
            who = f"API server {states.index(not due)}" if len(states) > 1 else "the server"
            how = f"{who} says that it is {'not' if due else 'still'} {words}"
            yield self._failure(one, "has no effect", how)

    def _tokens_meanwhile(self, one: TakenStep) -> Iterator[Problem]:
        """Checks that nothing was generated until the server was back, as the mode has it."""
        held, end = self._after(one, "held"), one.back and one.back.end
        if early := [r for r in held if _token_times(r)[0] < one.until]:
            how = f"a new request{_on_engine(early[0])} got tokens before the server was back"
            yield self._failure(one, "did not stop generation", how)
        elif end and (chunks := end.get("chunks_meanwhile")):
            how = f"open streams got {counted(chunks, 'chunk')} before the server was back"
            yield self._failure(one, "did not stop generation", how)
        elif held and one.rejects(self._run.version):
            how = f"one{_on_engine(held[0])} was answered once the server was back"
            yield self._failure(one, "did not reject new requests", how)
        # A request that was preempted waits for the resume, like one that never ran.
        may_keep = one.step.value == "keep" or (one.end and one.end.get("preemptions"))
        if (kept := self._kept(one)) and not may_keep:
            what = "did not abort" if one.step.aborts_requests else "did not wait for"
            how = f"{len(kept)} that had begun went on once the server was back"
            yield self._failure(one, f"{what} open requests", how)
        elif drained := self._drained(one):
            seconds = max(_token_times(request)[1] for request in drained) - one.began
            how = f"{len(drained)}{_on_engine(drained[0])} ran to the end, "
            how += f"with tokens for {seconds:.1f} s after the call"
            yield self._failure(one, "did not abort open requests", how)

    def _drained(self, one: TakenStep) -> list[RequestEvent]:
        """Returns the requests that ran on long after an abort, on an engine that aborted none."""
        met = self._met(one) if one.step.aborts_requests else []
        aborted = [*filter(one.has_aborted, met)]
        if aborted:  # a request that was not pinned may have been on any engine
            engines = {request.fields["engine"] for request in aborted}
            met = [r for r in met if None not in engines and r.fields["engine"] not in engines]
            met = [r for r in met if r.fields["engine"] is not None]
        # Another engine's aborts show when the call had arrived.
        since = max((request.time for request in aborted), default=one.began)
        late = [request for request in met if _has_run_on(request, since, one.until)]
        return [r for r in late if r.fields["engine"] == late[0].fields["engine"]]

    def _kept(self, one: TakenStep) -> list[RequestEvent]:
        times = ((request, *_token_times(request)) for request in self._met(one))
        return [r for r, first, last in times if first < one.began and one.until < last < math.inf]

    def _unmet(self, one: TakenStep) -> Iterator[Problem]:
        earlier = self.taken[one.place["number"] - 1] if one.place["number"] else None
        if earlier and not earlier.state.is_serving:
            return  # what it meets is up to the pause or the sleep
        met = self._met(one)
        if one.step.aborts_requests:
            met = [*filter(one.has_aborted, met)]
        elif one.step.value == "keep" and one.step.name == PAUSE:
            met = [request for request in met if request.time > one.until]
        if not (met or self._drained(one)):
            yield self._unchecked(one, "it met no open request; raise requests or output_tokens")

    def _cache_hits(self, one: TakenStep) -> Iterator[Problem]:
        if not (later := one.back if one.step.stops_generation else one):
            return
        answers = self._after(later, "cleared")
        if hits := [answer for answer in answers if answer.fields.get("cached_tokens")]:
            tokens = counted(hits[0].fields["cached_tokens"], "token")
            how = f"a prompt from before it had a hit of {tokens}{_on_engine(hits[0])}"
            yield self._failure(one, "did not clear the prefix cache", how)
        elif one.step.name == RESET_PREFIX_CACHE and answers:
            sent = (own for (purpose, _), own in self._sent.items() if purpose == "cached")
            last = {r.fields["engine"]: r for own in sent for r in own if r.time <= one.began}
            if not (last and all(r.fields.get("cached_tokens") for r in last.values())):
                yield self._unchecked(one, "a repeated prompt had no cache hit even before it")

    def _freed(self, end: StepFields) -> dict[str, int]:
        """Returns the bytes by GPU. A scenario may hold more GPUs than it has ranks."""
        before, after = end.get("gpus_before", {}), end.get("gpus_after", {})
        used = sorted(before, key=before.__getitem__, reverse=True)[: self._run.topology.world_size]
        return {uuid: before[uuid] - after[uuid] for uuid in used if uuid in after}

    def _memory_kept(self, one: TakenStep, end: StepFields) -> Iterator[Problem]:
        run, freed = self._run, self._freed(end)
        gpus = {gpu["uuid"]: gpu["index"] for gpu in run.manifest.get("gpus", ())}
        if not freed or len(freed) < min(len(gpus), run.topology.world_size):
            yield self._unchecked(one, "NVML did not give the memory in use on each GPU")
            return
        held = self._held_by_a_rank * (run.topology.world_size // len(freed))
        share = _SHARE_FREED if run.topology.pp == 1 else _SHARE_FREED_BY_A_STAGE
        uuid = min(freed, key=freed.__getitem__)
        if freed[uuid] < max(_LEAST_FREED, share * held):
            how = f"GPU {gpus[uuid]} got back {megabytes(max(0, freed[uuid]))} of the "
            how += f"{megabytes(end['gpus_before'][uuid])} in use"
            how += f", of which weights and KV cache take {megabytes(held)}" if held else ""
            yield self._failure(one, "did not free GPU memory", how)
        elif not held:
            yield self._unchecked(one, "the log does not give the size of the weights or KV cache")

    @cached_property
    def _held_by_a_rank(self) -> float:
        """The bytes of weights and KV cache, on the rank that logs the least."""
        lines = self._run.recording.lines()
        texts = [line.text for line in lines if line.time <= self._run.ready and "GiB" in line.text]
        # With a number of blocks, the cache is smaller than the memory that is there for it.
        has_blocks = "num-gpu-blocks-override" in self._run.answering_flags
        of_cache = markers.KV_CACHE_GIB[: 1 if has_blocks else None]
        return (_least([markers.WEIGHTS_GIB], texts) + _least(of_cache, texts)) * (1 << 30)

    def _reloaders(self, one: TakenStep) -> set[Process]:
        """Returns the processes that have logged this reload."""
        later = (other for other in self.taken if other.step == one.step)
        limit = next((other.began for other in later if other.began > one.began), math.inf)
        return {who for who, time in self._run.detector.reloads if one.began <= time < limit}

    def _no_reload(self, one: TakenStep) -> Iterator[Problem]:
        """Each rank logs it whose local rank is 0. On GPUs, a node usually has only one."""
        roster, logged = self._run.roster, self._reloaders(one)
        silent = [p for p in roster.holders if p.local_rank == 0 and p not in logged]
        if not logged:
            failure = self._failure(one, "has no effect", "no rank has logged a reload")
            yield not_shown(self._run, failure, "the reload", "line that tells of it")
        elif silent:
            rank = roster.rank(silent[0])
            who = roster.label(silent[0]) if rank is None else f"rank {rank}"
            failure = self._failure(one, "has no effect", f"{who} has not logged a reload")
            yield not_shown(self._run, failure, "the reload", f"line of {who} that tells of it")

    def _idle_adapter(self, one: TakenStep) -> Iterator[Problem]:
        pairs = defaultdict(list)
        for answer in self._after(one, "adapter"):
            if has_nan(answer):
                how = f"log-probabilities{_on_engine(answer)} are NaN"
                yield self._failure(one, "left an adapter that does not work", how)
                return
            if plain := self._baseline.get(_key(answer)):
                pairs[_on_engine(answer)].append((answer, plain))
        if pairs and not has_a_sampler(self._run):
            yield self._unchecked(one, "on simulated GPUs, an adapter cannot change an answer")
            return
        for where, own in pairs.items():
            if not any(self._has_changed(*pair) for pair in own):
                gap = max(largest_difference(*pair) for pair in own)
                how = f"its answers{where} are the base model's, with log-probabilities at most "
                how += f"{gap:.2f} apart"
                how += "; if it is that weak, lower outputs.tolerance" if round(gap, 2) else ""
                yield self._failure(one, "left an adapter without effect", how)
                return

    def _has_changed(self, answer: RequestEvent, plain: RequestEvent) -> bool:
        """A lower tolerance lowers the bar, since the base model's answers are held to it too."""
        gap, tolerance = largest_difference(answer, plain), self._tolerance
        is_beyond = gap > tolerance and _compare(answer, plain, tolerance)[0] is not None
        return gap > _LEAST_EFFECT or is_beyond

    @property
    def _tolerance(self) -> float:
        keys = self._run.scenario_keys.get("outputs")
        return float(keys["tolerance"]) if keys else Outputs().tolerance

    def _changed_outputs(self, one: TakenStep) -> Problem | None:
        answers = [a for a in self._after(one, "outputs") if _key(a) in self._baseline]
        if not (answers and has_a_sampler(self._run)):
            return None
        compared = [(a, *_compare(a, self._baseline[_key(a)], self._tolerance)) for a in answers]
        if wrong := [(answer, flaw) for answer, flaw, _ in compared if flaw]:
            first, flaw = wrong[0]
            steps = ", ".join(str(own.step) for own in self._since_last_outputs(one))
            message = (
                f"{CHANGED_OUTPUTS}; after [{steps}] {self._where(one)}, "
                f"in {len(wrong)} of {len(answers)} answers, first for prompt "
                f"{first.fields['prompt'] + 1}{_on_engine(first)}: {flaw}"
            )
            return Problem(Kind.WRONG_OUTPUT, first.time, message)
        if has_real_outputs(self._run) and not any(is_telling for *_, is_telling in compared):
            why = "the model is sure of no token, so nothing could fail; lower outputs.tolerance"
            return self._unchecked(one, why)
        return None

    def _since_last_outputs(self, one: TakenStep) -> list[TakenStep]:
        earlier = self.taken[: one.place["number"]]
        start = max((n for n, own in enumerate(earlier, 1) if self.has_outputs(own)), default=0)
        return [*earlier[start:], one]


def _compare(
    answer: RequestEvent, before: RequestEvent, tolerance: float
) -> tuple[str | None, bool]:
    """Returns how an answer differs from the earlier one, and whether it could have."""
    if has_nan(answer) or has_nan(before):
        return "log-probabilities are NaN", True
    if len(steps_of(answer)) != len(steps_of(before)):
        return "log-probabilities are missing", True
    found = match(steps_of(answer), steps_of(before), or_rounding(tolerance))
    text = None if found.has_near_tie else other_text(answer, before)
    return found.flaw or text, found.is_telling


def _least(patterns: Sequence[Pattern[str]], texts: list[str]) -> float:
    """Returns the least number that the first pattern which finds any has found."""
    found = ([float(m[1]) for m in map(pattern.search, texts) if m] for pattern in patterns)
    return min(next(filter(None, found), [0.0]))


def _token_times(request: RequestEvent) -> tuple[float, float]:
    """Returns when its first and last token came, which is never if it had none."""
    first, last = request.fields["first_token_seconds"], request.fields["last_token_seconds"]
    if first is None or last is None:
        return math.inf, math.inf
    return sent_at(request) + first, sent_at(request) + last


def _has_run_on(request: RequestEvent, since: float, until: float) -> bool:
    """Whether it got many tokens after one time, and its last before the other."""
    first, last = _token_times(request)
    if not (first < last and since + _SECONDS_AFTER_ABORT <= last < until):
        return False
    # Chunks, since an API server that is too busy to take the call also merges tokens.
    chunks = min(request.fields["chunks"], request.fields["asked"])
    return chunks * (last - max(first, since)) / (last - first) >= _CHUNKS_AFTER_ABORT


def _key(answer: RequestEvent) -> tuple[int | None, int]:
    return answer.fields["engine"], answer.fields["prompt"]


def _on_engine(request: RequestEvent) -> str:
    return "" if (engine := request.fields["engine"]) is None else f" on DP engine {engine}"
