"""Asking a pooling model for the same outputs alone, in a batch and while it is busy."""

import random
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count

from harness.core.pooling import Vector, distance, scale_of
from harness.core.recording.format import PooledOutputsFields, PooledRoundsFields, RequestLabels
from harness.core.response import Response
from harness.run.load import patterns
from harness.run.load.counters import Counters
from harness.run.load.probes import Probe, Probes
from harness.run.load.sender import send_batch
from harness.scenario.load import Load
from harness.scenario.requests import Batch, Request
from harness.scenario.schema import Scenario
from harness.scenario.sections import Outputs

_ROUNDS = 3
_MOST_BATCHES = 10  # rounds in which the balancer has to reach every DP engine
_MOST_TEXTS_UNDER_LOAD = 11
_LONGEST_FILLER = 1024
_USUAL_CONTEXT = 128

_Answers = list[tuple[int, Vector]]  # of one round, each with its text's place
# It records a request, and gives its response unless the run has to stop.
_Send = Callable[[Request, RequestLabels], Awaitable[Response | None]]
_Patterns = dict[int, tuple[Load, patterns.PatternContext]]


@dataclass(frozen=True, kw_only=True)
class _Texts(Probe):
    places: Sequence[int]


class PooledProbes(Probes):
    """Makes requests for the `outputs` prompts and three fillers. None can name its DP engine."""

    def __init__(self, scenario: Scenario, outputs: Outputs, context: int | None) -> None:
        super().__init__(outputs, [None] * scenario.parallel.dp, context, can_salt=True)
        self.api, self._query = scenario.load[0].api, outputs.query
        # With a very short and two long texts, any batch has mixed lengths.
        longest = min((context or _USUAL_CONTEXT) // 2, _LONGEST_FILLER)
        fillers = [patterns.some_words(max(1, n)) for n in (1, longest // 3, longest)]
        self.texts = [*patterns.padded(outputs), *fillers]
        # Else a decoder would take a repeated text from its prefix cache.
        self._salts = (f"probe-{number}" for number in count())

    def asking(self, places: Sequence[int]) -> Probe:
        body = patterns.pooling_body(self.api, [self.texts[n] for n in places], self._query)
        body["cache_salt"] = next(self._salts)
        labels: RequestLabels = {"stage": "pooled"}
        return _Texts(body, stream=False, keeps_answer=True, labels=labels, places=places)

    def next(self, engine: int | None, pattern: int, number: int) -> Probe:
        self.sent[None] += 1
        return self.asking([(self.sent[None] - 1) % len(self.texts)])


class _Unanswered(Exception):
    """A request has failed, or its answer cannot be compared. Its own event says which."""

    def __init__(self, may_go_on: bool) -> None:
        self.may_go_on = may_go_on


class PooledOutputs:
    """Compares one server's answers to the same texts. A boolean says whether the run may go on."""

    def __init__(self, probes: PooledProbes, outputs: Outputs, counters: Counters) -> None:
        self._probes, self._outputs, self._counters = probes, outputs, counters
        self._places = range(len(probes.texts))
        self._usual: list[Vector] = []
        self._at_first: list[list[float]] = []
        self._tokens = self._dimensions = self._most_in_flight = 0

    async def before_load(self, send: _Send) -> bool:
        """Gets the usual answers, before any load can have corrupted the server."""
        try:
            rounds = [await self._alone(send) for _ in range(_ROUNDS)]
        except _Unanswered as failure:
            return failure.may_go_on
        self._usual = [self._central(some) for some in zip(*rounds, strict=True)]
        self._at_first = [*map(self._farthest, rounds)]
        return True

    async def after_load(
        self, send: _Send, loads: _Patterns, record: Callable[[PooledOutputsFields], object]
    ) -> bool:
        """Sends the texts idle and within these patterns. It records nothing if one is unsound."""
        if not self._usual:
            return True
        try:
            result = await self._when_idle(send)
            for pattern, (load, context) in loads.items():
                result["repeats"].append(await self._within(send, pattern, load, context))
        except _Unanswered as failure:
            return failure.may_go_on
        record(result)
        return True

    async def _alone(self, send: _Send) -> _Answers:
        requests = [self._probes.asking([n]) for n in self._places]
        return await self._round(send, [Batch(requests, concurrency=1)])

    async def _when_idle(self, send: _Send) -> PooledOutputsFields:
        probes, places, before, self._tokens = self._probes, self._places, {}, 0
        if len(probes.pins) > 1:
            await self._counters.settled_total()
            before = await self._counters.by_engine()
        alone = [await self._alone(send) for _ in range(_ROUNDS)]
        batches, gains, chance = list[_Answers](), list[int](), random.Random(0)
        # vLLM lets no pooling request name its engine, so the counters must show who had some.
        while len(batches) < _ROUNDS or (not all(gains) and len(batches) < _MOST_BATCHES):
            shuffled = [probes.asking(chance.sample(places, len(places))) for _ in probes.pins]
            batches.append(await self._round(send, [Batch(shuffled)]))
            gains = await self._counters.gains(before, self._tokens) if before else []
        own = self._usual[: len(self._outputs.prompts)]
        return {
            "values": [[float(f"{x:.6g}") for x in vector] for vector in own],
            "repeats": [
                {"way": "first", "distances": self._at_first},
                {"way": "alone", "distances": [*map(self._farthest, alone)]},
                {"way": "batch", "distances": [*map(self._farthest, batches)]},
            ],
            "by_engine": gains,
        }

    async def _within(
        self, send: _Send, pattern: int, load: Load, context: patterns.PatternContext
    ) -> PooledRoundsFields:
        """Repeats a pattern with probes, until enough were sent and no doubt is left."""
        rounds: list[list[float]] = []
        self._most_in_flight = answered = 0
        enough = min(len(self._places), _MOST_TEXTS_UNDER_LOAD)
        while True:
            batches = self._probes.mixed_into(load, context, pattern, len(rounds))
            answers = await self._round(send, batches, pattern)
            answered += len(answers)
            rounds.append(self._farthest(answers))
            bad = [n for n, one in enumerate(rounds) if max(one) > self._outputs.tolerance]
            is_covered = answered >= enough or len(rounds) >= _ROUNDS
            if len(bad) > 1 or (is_covered and (not bad or len(rounds) - bad[0] > _ROUNDS)):
                most = self._most_in_flight
                return {
                    "way": "busy",
                    "distances": rounds,
                    "pattern": pattern,
                    "most_in_flight": most,
                }

    def _central(self, answers: Sequence[tuple[int, Vector]]) -> Vector:
        """Picks the answer nearest to the others, so that one bad answer cannot seem to repeat."""
        vectors, api = [vector for _, vector in answers], self._probes.api
        return min(vectors, key=lambda one: sum(distance(one, other, api) for other in vectors))

    def _farthest(self, answers: _Answers) -> list[float]:
        found = [0.0] * len(self._usual)
        scale = scale_of(self._usual[: len(self._outputs.prompts)])
        for n, vector in answers:
            gap = distance(vector, self._usual[n], self._probes.api, scale)
            found[n] = max(found[n], round(gap, 9))
        return found

    async def _round(self, send: _Send, batches: Iterable[Batch], pattern: int = 0) -> _Answers:
        answers: _Answers = []
        in_flight = 0

        async def send_one(request: Request) -> bool:
            nonlocal in_flight
            in_flight += 1
            labels: RequestLabels = {"stage": "rerun", "pattern": pattern}
            if isinstance(request, _Texts):
                labels, self._most_in_flight = request.labels, max(self._most_in_flight, in_flight)
            response = await send(request, labels)
            in_flight -= 1
            if response and isinstance(request, _Texts):
                answers.extend(zip(request.places, self._vectors_of(response), strict=True))
            return response is not None

        for batch in batches:
            if not await send_batch(batch, send_one):
                raise _Unanswered(may_go_on=False)
        return answers

    def _vectors_of(self, response: Response) -> list[Vector]:
        pooled, vectors = response.pooled, response.vectors
        if not (pooled and vectors) or "flaw" in pooled:
            raise _Unanswered(may_go_on=True)
        self._dimensions = self._dimensions or pooled["dimensions"]
        if pooled["dimensions"] != self._dimensions:
            raise _Unanswered(may_go_on=True)
        self._tokens += response.prompt_tokens or 0
        return vectors
