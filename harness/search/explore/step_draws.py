"""Sequences of patterns with steps between and during them, drawn by a state machine."""

import random
from collections.abc import Callable, Iterator, Sequence

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from harness.core.compat.flags import ADAPTER, companions_in
from harness.scenario import steps
from harness.scenario.schema import Scenario
from harness.scenario.step_needs import adapters_of_steps
from harness.scenario.steps import VALUES, ServerState, Step
from harness.scenario.writing import Keys
from harness.search.explore import draws
from harness.search.explore.draws import RequestSequence

_MOVES = 10  # steps and patterns in one sequence, before those that bring the server back
_LONG_ANSWER = 64  # tokens, so that requests are still open when a step comes


def possible_steps(scenario: Scenario, can_run: Callable[[Keys], bool]) -> list[Step]:
    """Returns the steps of each shortest list for whose pattern `can_run` holds."""
    found: list[Step] = []
    for own in _shortest_lists(scenario):
        if can_run({"requests": 1, "before": [step.written for step in own]}):
            found += own
    if Step(steps.WAKE_UP) in found:
        found += [Step(steps.WAKE_UP, tag) for tag in VALUES[steps.WAKE_UP]]
    return [*dict.fromkeys(found)]


def _shortest_lists(scenario: Scenario) -> Iterator[list[Step]]:
    starts = [[Step(name, one)] for name in (steps.PAUSE, steps.SLEEP) for one in VALUES[name]]
    starts += [[Step(steps.RELOAD_WEIGHTS)], [Step(steps.RESET_PREFIX_CACHE)]]
    starts += [[Step(steps.PAUSE, "keep"), Step(steps.RESET_WEIGHTS)]]
    served = [one for one in companions_in(scenario.flags) if one.role == ADAPTER]
    adapters = [f"{one.name}-again={one.source}" for one in served]
    adapters += [f"{one.name}={one.source}" for one in adapters_of_steps(scenario)]
    starts += [[Step(steps.LOAD_ADAPTER, adapter)] for adapter in adapters]
    for start in starts:
        state = ServerState()
        for step in start:
            state = state.after(step)
        yield start + state.way_back()


def sequences_with_steps(
    scenario: Scenario, possible: Sequence[Step], can_pin: bool, count: int, seed: str
) -> list[RequestSequence]:
    """Draws like `draws.sequences`. Each sequence has a step, and each step can work."""
    drawn: list[RequestSequence] = []
    context = draws.context_of(scenario)

    class Server(RuleBasedStateMachine):
        """Follows what the steps make of a server, and gives them to the next pattern."""

        def __init__(self) -> None:
            super().__init__()
            self.state, self.pending, self.sequence = ServerState(), list[Step](), RequestSequence()

        @rule(data=st.data())
        def take_a_step(self, data: st.DataObject) -> None:
            step = data.draw(st.sampled_from([s for s in possible if not self.state.why_not(s)]))
            self.state = self.state.after(step)
            self.pending.append(step)

        @precondition(lambda self: self.pending)
        @rule(load=draws.patterns(scenario, can_pin), when=st.sampled_from(["during", "before"]))
        def send_a_pattern(self, load: Keys, when: str) -> None:
            if when == "during" and context > 2 * _LONG_ANSWER:
                load = _with_long_answers(load, context)
            written = [step.written for step in (*self.pending, *self.state.way_back())]
            self.sequence.append(load | {when: written})
            self.state, self.pending = ServerState(), []

        def teardown(self) -> None:
            drawn.extend([self.sequence] if self.sequence else [])

    settings = hypothesis.settings(draws.generating(2 * count + 20), stateful_step_count=_MOVES)
    run_state_machine_as_test(hypothesis.seed(seed)(Server), settings=settings)
    chance, distinct = random.Random(seed), [*{repr(one): one for one in drawn}.values()]
    chance.shuffle(distinct)
    return draws.with_own_seeds(distinct[:count], scenario, chance)


def _with_long_answers(load: Keys, context: int) -> Keys:
    longest = "prefix_tokens" if "prefix_tokens" in load else "prompt_tokens"
    room = context - _LONG_ANSWER - 1
    return load | {"output_tokens": _LONG_ANSWER, longest: min(load[longest], room)}
