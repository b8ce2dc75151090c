"""Probes: prompts whose answers are known from the idle server, and their places in a load."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from harness.core.cache import digest
from harness.core.recording.format import RequestLabels
from harness.run.load import patterns
from harness.scenario.load import Load
from harness.scenario.requests import Batch, Request
from harness.scenario.sections import Outputs

IDLE_SALT = "idle"  # under which the idle server has cached the probes' prompts
MOST_PROMPTS = 8
_MARKERS = ("582914", "307465", "946138", "713852")
_LOGBOOK = "The tide came in. The boats left the quay. The lamps were lit. The tide went out. "
_LOGBOOK_TOKENS, _MARKER_TOKENS = 24, 40  # at most, for the usual tokenizers
_MARKED_TOKENS = 200  # more than a usual block, since only whole ones are cached
KINDS = 3  # a short prompt, a long one that is cached, and a long one that is not
_EVERY, _THINNED_AFTER = 3, 256  # requests; a long load gets ever fewer probes
_LONGEST = 60.0  # seconds
_OPEN_ENDED = ("soak", "concurrency", "poisson", "replay")


@dataclass(frozen=True, kw_only=True)
class Probe(Request):
    """A request whose answer is compared, with the labels that its event gets."""

    labels: RequestLabels


class Probes:
    """Makes one server's probes. Each engine gets the kinds, and each kind its prompts, in turn."""

    def __init__(
        self, outputs: Outputs, pins: Sequence[int | None], context: int | None, can_salt: bool
    ) -> None:
        self._tokens, self.pins, self._can_salt = outputs.tokens, pins, can_salt
        own = patterns.padded(outputs)[:MOST_PROMPTS]
        # Half of the room, since the tokenizer is unknown.
        room = (context - outputs.tokens) // 2 if context else _MARKED_TOKENS
        length = min(max(_MARKED_TOKENS, outputs.padding), room) - _MARKER_TOKENS
        marked = [_marked(m, length // _LOGBOOK_TOKENS) for m in _MARKERS if length >= 0]
        self._prompts, self._own = [*own, *marked], len(own)
        self._turns = cycle(pins)
        self.sent: Counter[int | None] = Counter()  # under load, by engine

    def when_idle(self, engine: int | None) -> list[Batch]:
        """Gives every prompt alone, and then two at a time, which shows the healthy spread."""
        return [
            Batch(
                [
                    self._probe(prompt, engine, IDLE_SALT, {"stage": "idle", "round": number})
                    for prompt in range(len(self._prompts))
                ],
                concurrency=number + 1,
            )
            for number in range(2)
        ]

    def alone(self, engine: int | None, salt: str, labels: RequestLabels) -> list[Probe]:
        """Gives every prompt once, to be sent one by one."""
        return [self._probe(prompt, engine, salt, labels) for prompt in range(len(self._prompts))]

    def next(self, engine: int | None, pattern: int, number: int) -> Probe:
        """Gives an engine's next probe, for the round `number` of a pattern."""
        turn, kind = divmod(count := self.sent[engine], KINDS)
        self.sent[engine] += 1
        prompt, is_cached = turn % self._own, turn % 2 == 1
        if kind and (marked := len(self._prompts) - self._own):
            prompt, is_cached = self._own + (turn + kind) % marked, kind == 1
        is_cached |= not self._can_salt
        labels: RequestLabels = {"stage": "probe", "pattern": pattern, "round": number}
        labels["is_cached"] = is_cached
        return self._probe(prompt, engine, IDLE_SALT if is_cached else f"probe-{count}", labels)

    def mixed_into(
        self, load: Load, context: patterns.PatternContext, pattern: int, number: int
    ) -> Iterator[Batch]:
        """Yields a pattern again. Probes replace some requests, so its batches keep their size."""
        batches = patterns.batches(load.model_copy(update={"waves": 2}), context)
        for place, batch in enumerate(batches):
            requests: Iterable[Request] = (
                self._uncached(request, [pattern, number]) for request in batch.requests
            )
            if load.pattern == "ramp":
                requests = _last_of(list(requests))
            if not (load.pattern == "shared_prefix" and place == 0 and load.requests > 1):
                requests = self._replacing(requests, pattern, number)
            limit = min(batch.duration or _LONGEST, _LONGEST)
            yield Batch(requests, batch.concurrency, limit if load.pattern in _OPEN_ENDED else None)

    def _replacing(self, given: Iterable[Request], pattern: int, number: int) -> Iterator[Request]:
        """Replaces every third request, and the last ones, which are padded and preempted first."""
        rest = iter(given)
        ahead, place = deque(islice(rest, len(self.pins))), 0
        while ahead:
            request, later = ahead.popleft(), next(rest, None)
            ahead.extend([later] if later else [])
            if not later or (place + number) % (_EVERY * (1 + place // _THINNED_AFTER)) == 0:
                engine = next(self._turns) if request.engine is None else request.engine
                request = replace(self.next(engine, pattern, number), at=request.at)
            place += 1
            yield request

    def _uncached(self, request: Request, occasion: list[int]) -> Request:
        salt = digest([request.body.get("cache_salt"), *occasion])
        return replace(request, body=request.body | self._salt(salt))

    def _probe(self, prompt: int, engine: int | None, salt: str, labels: RequestLabels) -> Probe:
        labels = labels | {"prompt": prompt, "is_greedy": True}
        if prompt >= self._own:
            labels["marker"] = _MARKERS[prompt - self._own]
        body = patterns.greedy_body(self._prompts[prompt], self._tokens) | self._salt(salt)
        return Probe(body, engine=engine, wants_logprobs=True, keeps_answer=True, labels=labels)

    def _salt(self, salt: str) -> dict[str, str]:
        return {"cache_salt": salt} if self._can_salt else {}


def _marked(marker: str, entries: int) -> str:
    """Makes a prompt that even a small model continues with the number at its start."""
    return f"The harbour code is {marker}. " * 2 + _LOGBOOK * entries + "The harbour code is"


def _last_of(ramp: list[Request]) -> list[Request]:
    start = max(0.0, ramp[-1].at - _LONGEST)
    return [replace(request, at=request.at - start) for request in ramp if request.at >= start]
