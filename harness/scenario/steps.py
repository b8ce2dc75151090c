"""The steps of a pattern's `before` and `during`, and the orders in which they can work.

docs/steps.md is their manual.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from harness.core.compat.flags import ADAPTER, Companion
from harness.core.text import did_you_mean
from harness.scenario.values import without_variables, written_as

PAUSE, RESUME, SLEEP, WAKE_UP = "pause", "resume", "sleep", "wake_up"
RESET_WEIGHTS, RELOAD_WEIGHTS = "reset_weights", "reload_weights"
RESET_PREFIX_CACHE = "reset_prefix_cache"
LOAD_ADAPTER, UNLOAD_ADAPTER = "load_adapter", "unload_adapter"
_TAGS = ("weights", "kv_cache")
# What each step takes. The first is what it has when it is written alone.
VALUES: dict[str, tuple[str | int | None, ...]] = {
    PAUSE: ("abort", "wait", "keep"),
    RESUME: (None,),
    SLEEP: (1, 2),
    WAKE_UP: (None, *_TAGS),
    RESET_WEIGHTS: (None,),
    RELOAD_WEIGHTS: (None,),
    RESET_PREFIX_CACHE: (None,),
}
_ADAPTER_FORMS = {LOAD_ADAPTER: ("NAME=PATH", "[^=]+=.+"), UNLOAD_ADAPTER: ("NAME", "[^=]+")}


@dataclass(frozen=True)
class Step:
    """One thing that a trainer or an operator asks of a running server."""

    name: str
    value: str | int | None = None

    def __str__(self) -> str:
        value = self.adapter or self.value
        return self.name if value is None else f"{self.name}: {value}"

    @property
    def written(self) -> str | dict[str, Any]:
        return self.name if self.value is None else {self.name: self.value}

    @property
    def adapter(self) -> str | None:
        """The name of the adapter that it loads or unloads."""
        return str(self.value).partition("=")[0] if self.name in _ADAPTER_FORMS else None

    @property
    def companion(self) -> Companion | None:
        """The files that it loads."""
        name, _, source = str(self.value).partition("=")
        return Companion(ADAPTER, source, name=name) if self.name == LOAD_ADAPTER else None

    @property
    def stops_generation(self) -> bool:
        return self.name in (PAUSE, SLEEP)

    @property
    def aborts_requests(self) -> bool:
        return self.name == SLEEP or self == Step(PAUSE, "abort")

    @property
    def rejects_requests(self) -> bool:
        """Whether newer releases refuse new requests after it, which otherwise wait."""
        return self.name == PAUSE and self.value != "keep"

    @property
    def clears_prefix_cache(self) -> bool:
        return self.name in (PAUSE, SLEEP, RESET_PREFIX_CACHE)


def step_from(written: Any) -> Step:
    if isinstance(written, Step):
        return written
    if isinstance(written, str):
        written = {written: None}
    if not isinstance(written, dict) or len(written) != 1:
        raise ValueError("a step is a name, or one name with a value, such as `pause: keep`")
    ((name, value),) = written.items()
    name = str(name).lower().replace("-", "_")
    if name in _ADAPTER_FORMS:
        form, pattern = _ADAPTER_FORMS[name]
        if not (isinstance(value, str) and re.fullmatch(pattern, value)):
            raise ValueError(f"write this step as `{name}: {form}`")
        return Step(name, without_variables(value))
    if name not in VALUES:
        fix = did_you_mean(name, [*VALUES, *_ADAPTER_FORMS])
        raise ValueError(f"there is no step '{name}'; {fix}")
    choices = {str(one): one for one in VALUES[name] if one is not None}
    if value is not None and str(value).lower() not in choices:
        raise ValueError(f"{name} takes {' or '.join(choices) or 'no value'}, and not {value!r}")
    return Step(name, VALUES[name][0] if value is None else choices[str(value).lower()])


def _json_forms() -> Iterator[dict[str, Any]]:
    yield {"enum": [*VALUES]}
    values: dict[str, Any] = {
        name: {"enum": [*filter(None, own)]} for name, own in VALUES.items() if any(own)
    }
    for name, (_, pattern) in _ADAPTER_FORMS.items():
        values[name] = {"type": "string", "pattern": f"^{pattern}$"}
    one_key = {"additionalProperties": False, "minProperties": 1, "maxProperties": 1}
    yield {"type": "object", "properties": values, **one_key}


WrittenStep = Annotated[
    Step,
    PlainValidator(step_from),
    PlainSerializer(lambda step: step.written),
    written_as(*_json_forms()),
]


@dataclass(frozen=True)
class ServerState:
    """What the steps so far have made of a server. By default it is as it was started."""

    is_paused: bool = False
    asleep: tuple[str, ...] = ()  # the tags that are still to be woken up
    has_weights: bool = True
    adapters: tuple[str, ...] = ()  # that steps have loaded

    @property
    def is_serving(self) -> bool:
        return not (self.is_paused or self.asleep)

    def after(self, step: Step) -> "ServerState":
        if step.name in (PAUSE, RESUME):
            return replace(self, is_paused=step.name == PAUSE)
        if step.name == SLEEP:
            return replace(self, asleep=_TAGS, has_weights=step.value == 1)
        if step.name == WAKE_UP:
            return replace(
                self, asleep=tuple(t for t in self.asleep if step.value not in (None, t))
            )
        if step.name in (RESET_WEIGHTS, RELOAD_WEIGHTS):
            return replace(self, has_weights=step.name == RELOAD_WEIGHTS)
        if step.name == LOAD_ADAPTER:
            return replace(self, adapters=(*self.adapters, str(step.adapter)))
        return replace(self, adapters=tuple(a for a in self.adapters if a != step.adapter))

    def why_not(self, step: Step) -> str | None:
        """Says why the step cannot work now, or could not be shown to have worked."""
        later = self.after(step)
        if step.stops_generation and not self.is_serving:
            both = "; sleep pauses by itself, and wake_up resumes"
            return f"the server is {self._condition} already{both * (later != self)}"
        if step.name == RESUME and not self.is_paused:
            return f"the server is not paused{'; wake_up ends a sleep' * bool(self.asleep)}"
        if step.name == WAKE_UP and later == self:
            return f"{step.value or 'the server'} is not asleep; put sleep before it"
        if step.name == RESET_WEIGHTS and not (self.is_paused and self.has_weights):
            return "it needs a paused server that has its weights; put pause before it"
        if step.name == RELOAD_WEIGHTS and "weights" in self.asleep:
            return "the weights have no GPU memory; put `wake_up: weights` before it"
        # vLLM serves again once all is awake, so the KV cache has to wait for the reload.
        if not later.has_weights and not (later.is_paused or "kv_cache" in later.asleep):
            first = "`wake_up: weights` and " * ("weights" in self.asleep)
            return f"the weights are discarded; put {first}reload_weights before it"
        if step.name == RESET_PREFIX_CACHE and not self.is_serving:
            return f"a server that is {self._condition} has cleared that cache already; remove it"
        if step.adapter and not self.is_serving:
            return f"a server that is {self._condition} cannot show that the adapter answers"
        if step.name == LOAD_ADAPTER and step.adapter in self.adapters:
            return "that adapter is loaded already"
        if step.name == UNLOAD_ADAPTER and later == self:
            return "no step before it in this list has loaded that adapter"
        return None

    def way_back(self) -> list[Step]:
        """Gives the steps after which the server is as it was started."""
        steps = []
        if not self.has_weights:
            steps += [Step(WAKE_UP, "weights")] * ("weights" in self.asleep)
            steps += [Step(RELOAD_WEIGHTS)]
        steps += [Step(WAKE_UP)] * bool(self.asleep) + [Step(RESUME)] * self.is_paused
        return steps + [Step(UNLOAD_ADAPTER, name) for name in self.adapters]

    @property
    def _condition(self) -> str:
        return "asleep" if self.asleep else "paused"


def in_working_order(steps: list[Step]) -> list[Step]:
    """Checks a list of steps. It must leave the server as it found it, since searches repeat it."""
    state = ServerState()
    for number, step in enumerate(steps, 1):
        if cause := state.why_not(step):
            raise ValueError(f"step {number} ({step}) cannot work: {cause}")
        state = state.after(step)
    if missing := state.way_back():
        fix = f"end them with [{', '.join(map(str, missing))}]"
        raise ValueError(f"the steps must leave the server as they found it; {fix}")
    return steps


def belonging_together(steps: Sequence[Step]) -> list[list[int]]:
    """Groups the places of steps that can only be left out together, such as pause and resume."""
    groups: list[list[int]] = []
    latest: dict[str, list[int]] = {}  # by the name of the first step, or of the adapter
    state = ServerState()
    for place, step in enumerate(steps):
        ends_deep_sleep = step.name == RELOAD_WEIGHTS and state.asleep and not state.has_weights
        if step.name == UNLOAD_ADAPTER:
            latest[f"adapter {step.adapter}"].append(place)
        elif step.name in (RESUME, WAKE_UP) or ends_deep_sleep:
            latest[SLEEP if state.asleep else PAUSE].append(place)
        else:
            groups.append([place])
            latest[f"adapter {step.adapter}" if step.adapter else step.name] = groups[-1]
        state = state.after(step)
    return sorted(groups, key=max)  # what happens within a pause may have to go before it can
