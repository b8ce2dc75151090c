"""Which answers under load are wrong, and which outputs are plain nonsense."""

import pytest

from fixtures.edited import Edited
from harness.core.logprobs import loop_in, match, or_rounding
from harness.core.probe_comparison import ProbeComparison
from harness.core.recording.format import Event
from harness.scenario.sections import Outputs
from tests.support import REPOSITORY

STORED = REPOSITORY / "fixtures/recordings/sim-0.36.0-dp2-ep-graph"


def step(token, logprob=-0.1, runner_up=-3.03):
    return {
        "chosen": str(token),
        "logprob": logprob,
        "top": {str(token): logprob, "2nd": runner_up},
    }


def said(prompt, shift=0.0):
    return [step(f"{prompt}.{n}", -0.1 - (shift if n == 2 else 0), -9.03) for n in range(20)]


def answer(stage, prompt, steps=None, number=0, engine=0, text="some words", **labels):
    steps = steps or said(prompt)
    fields = {"stage": stage, "prompt": prompt, "round": number, "engine": engine, "pattern": 0}
    fields |= {"logprobs": steps, "text": text, "error": None, "is_cached": False, "seconds": 0.1}
    fields |= {"asked": len(steps), "tokens": len(steps), "chunks": len(steps), "hung_up": False}
    fields |= {"finish_reason": "length", "may_stop_early": False}
    return fields | labels


def idle(spread=0.0, engines=(0,)):
    return [
        answer("idle", prompt, said(prompt, spread * number), number, engine, marker=f"11{prompt}")
        for engine in engines
        for number in range(2)
        for prompt in range(3)
    ]


def compared(*probes, spread=0.0):
    return ProbeComparison([Event(0, "request", f) for f in (*idle(spread), *probes)], 0.5)


def off_by(shift, prompt, number, pattern=0):
    return answer("probe", prompt, said(prompt, shift), number, pattern=pattern)


@pytest.mark.parametrize(
    ("probes", "repeats"),
    [
        ([(0.4, 0, 0), (0.4, 1, 1)], False),
        ([(0.6, 0, 0), (0.6, 1, 1)], True),
        ([(0.6, 0, 0), (0.6, 1, 0)], False),  # one round
        ([(0.6, 0, 0), (0.6, 0, 1)], False),  # one prompt, which rounds alike again
        ([(2.5, 0, 0), (0.6, 0, 1), (2.5, 0, 2)], True),
        ([(2.5, 0, 0, 0), (2.5, 1, 0, 1)], True),  # a rare one, in two patterns
        ([(0.6, 0, 0, 0), (0.6, 1, 0, 1)], False),
    ],
)
def test_only_a_difference_that_repeats_counts(probes, repeats):
    assert bool(compared(*(off_by(*one) for one in probes)).repeated) == repeats


@pytest.mark.parametrize(("spread", "tolerance"), [(0.2, 0.5), (0.4, 0.8), (1, 2), (1.1, 0.5)])
def test_the_healthy_spread_widens_the_tolerance_but_a_fault_of_pairs_does_not(spread, tolerance):
    assert compared(spread=spread).tolerance == pytest.approx(tolerance)


def test_coarse_logits_may_differ_by_two_of_their_steps():
    def flaw(gaps, shift):
        theirs = {"chosen": "a", "logprob": -0.3, "top": {str(g): -0.3 - g for g in gaps}}
        return match([theirs | {"logprob": -0.3 - shift}], [theirs], or_rounding(0.5)).flaw

    assert [bool(flaw([0, 3, 4, 6], shift)) for shift in (2, 2.1)] == [False, True]
    assert flaw([0, 3, 4.125, 6], 0.6)
    assert flaw([0, 4], 0.6)  # one gap says nothing of the type


@pytest.mark.parametrize(("prompts", "repeats"), [(2, False), (3, True)])
def test_loops_after_a_near_tie_take_three_prompts(prompts, repeats):
    def after_a_tie(stage, prompt, chosen, rest):
        tie = {"chosen": chosen, "logprob": -0.7, "top": {"a": -0.7, "b": -0.71}}
        number = prompt if stage == "probe" else 0
        return Event(0, "request", answer(stage, prompt, [tie, *rest], number, text="!" * 20))

    answers = [after_a_tie("idle", prompt, "a", said(prompt)) for prompt in range(3)]
    answers += [after_a_tie("probe", prompt, "b", [step("!")] * 20) for prompt in range(prompts)]
    assert bool(ProbeComparison(answers, 0.5).beyond_rounding) == repeats


def test_another_requests_number_needs_no_repeat():
    (leak,) = compared(answer("probe", 0, text="it is 112", marker="110")).repeated
    assert "says 112" in leak.how
    own = [answer(stage, 0, text="it is 110", marker="110") for stage in ("idle", "probe")]
    assert not compared(*own).wrong


def test_the_same_tokens_must_give_the_same_text_under_load():
    garbled = [answer("probe", 0, number=n, text="some wrds") for n in range(2)]
    assert "the text has 'some wrds', not 'some words'" in compared(*garbled).repeated[0].how
    tie = {"logprob": -0.7, "top": {"a": -0.7, "b": -0.71}}
    parted = [
        answer(s, 0, [tie | {"chosen": t}], text=t) for s, t in (("idle", "a"), ("probe", "b"))
    ]
    assert not compared(*parted).wrong


@pytest.mark.parametrize(
    ("tokens", "text", "is_loop"),
    [
        ("abc" + "!" * 16, "abc" + "!" * 16, True),
        ("xyz" * 7, " the cat sat" * 7, True),
        ("!" * 15, "!" * 15, False),
        ("wxyz" * 6, "one whole phrase " * 6, False),
        ("ab" + "$" * 18, "Paris.", False),  # its EOS, which has no text
    ],
)
def test_what_a_loop_is(tokens, text, is_loop):
    assert bool(loop_in([*map(step, tokens)], text)) == is_loop


def recording(*answers, prompts=3, **keys):
    """A healthy run of two engines with real weights, and these answers in it."""
    run = Edited(STORED)
    run.manifest["stand_ins"], run.manifest["model"]["dummy_weights"] = [], False
    outputs = Outputs(prompts=[*"abcdefgh"[:prompts]], **keys)
    run.manifest["scenario"]["outputs"] = outputs.model_dump()
    if not any(one["stage"] == "outputs" for one in answers):
        answers += (*(answer("outputs", p, engine=e) for p in range(prompts) for e in (0, 1)),)
    time = run.first("load-done").time
    run.events += [Event(time - 0.001, "request", one) for one in answers]
    run.events.sort(key=lambda event: event.time)
    return run


def outcome(run, is_strict=False):
    run.manifest["scenario"]["known_failure"] = []
    verdict = run.verdict(is_strict=is_strict)
    texts = [failure.message for failure in verdict.causes] + verdict.evidence_notes
    return verdict.outcome, " ".join(texts)


BOTH, WRONG = idle(engines=(0, 1)), [off_by(0.6, 0, 0), off_by(0.6, 1, 1)]
STUCK = [answer("probe", n, [step("!")] * 20, n, text="!" * 20) for n in range(2)]
UNSURE = [step(n, -0.7, -0.71) for n in range(20)]
ALIKE = [answer("idle", prompt, engine=engine) for prompt in (3, 4, 5) for engine in (0, 1)]
APART = [one | {"logprobs": said(one["prompt"], one["engine"])} for one in BOTH]
FINE = off_by(0, 0, 0)
PAIRS = [answer("idle", prompt, said(prompt, 1.1), 1, 1) for prompt in range(2)]


@pytest.mark.parametrize(
    ("answers", "when_asked", "by_default", "words"),
    [
        ([*BOTH, off_by(0.1, 0, 0)], "passed", "passed", ""),
        ([*BOTH, *WRONG], "failed", "passed", "token 3 is the same, with log-probabilities 0.60"),
        ([*BOTH, WRONG[0]], "passed", "passed", "did not repeat"),
        ([*BOTH, *STUCK], "failed", "failed", "it repeats itself"),
        ([*BOTH, answer("probe", 0, text="112")], "failed", "failed", "another request's"),
        ([*BOTH, answer("probe", 0, [step(1, None)])], "failed", "failed", "NaN"),
        ([*APART, off_by(0, 0, 0)], "failed", "failed", "engine 1 differs from engine 0"),
        ([*APART, *ALIKE, off_by(0, 0, 0)], "failed", "passed", "engine 1 differs from engine 0"),
        ([*BOTH, *PAIRS, FINE], "failed", "passed", "two requests at a time differ"),
        ([*BOTH, PAIRS[0], FINE], "passed", "passed", "did not repeat"),
        ([*BOTH, answer("idle", 0, number=1, text="112"), FINE], "failed", "failed", "says 112"),
        (BOTH, "error", "passed", "no probe was answered"),
        ([answer(s, 0, UNSURE) for s in ("idle", "probe")], "error", "passed", "sure of no token"),
    ],
)
def test_what_fails_and_what_is_only_a_note(answers, when_asked, by_default, words):
    for keys, expected in (({"under_load": "fail"}, when_asked), ({}, by_default)):
        found, text = outcome(recording(*answers, **keys))
        assert (found, words in text) == (expected, True)


def test_strict_makes_the_note_a_failure_and_a_check_without_probes_never_passes():
    assert outcome(recording(*BOTH, *WRONG), is_strict=True)[0] == "failed"
    assert outcome(recording(under_load="fail"))[0] == "error"


def test_probes_that_met_no_other_request_are_noted():
    note = "not checked among other requests"
    assert note in outcome(recording(*BOTH, FINE, under_load="fail"))[1]
    assert note not in outcome(recording(*BOTH, FINE, off_by(0, 1, 0), under_load="fail"))[1]


def on_engine_1(steps_of, text, prompts=3):
    healthy = [answer("outputs", prompt) for prompt in range(prompts)]
    return healthy + [answer("outputs", p, steps_of(p), 0, 1, text) for p in range(prompts)]


EVEN = {"chosen": "0", "logprob": -11.0, "top": dict.fromkeys("01234", -11.0)}


@pytest.mark.parametrize(
    ("steps_of", "text", "prompts", "words"),
    [
        (lambda p: [step("!", -0.1 * p)] * 4, "!!!!", 3, "every prompt gets the same answer"),
        (lambda p: said(0, 0.1 * p), "a text", 2, "every prompt gets the same answer"),
        (lambda p: said(0)[:1], "a", 2, "every prompt gets the same answer"),
        (lambda p: [step(p), *[step("!")] * 19], "!" * 19, 3, "ends by repeating"),
        (lambda p: [EVEN] * 3, "!!!", 1, "equally likely"),
        (lambda p: said(0, 0.1 * p)[:4], "<think> Okay", 3, None),
        (lambda p: [step(p), *[step("eos")] * 19], "Yes", 3, None),
    ],
)
def test_plain_nonsense_needs_no_reference(steps_of, text, prompts, words):
    run = recording(*on_engine_1(steps_of, text, prompts), prompts=prompts)
    found, message = outcome(run)
    assert found == ("failed" if words else "passed")
    assert not words or (words in message and "on DP engine 1" in message)
    run.manifest["model"]["dummy_weights"] = True
    assert outcome(run)[0] == "passed"


@pytest.mark.parametrize(("loops", "theirs", "fails"), [(2, 0, True), (1, 0, False), (2, 2, False)])
def test_loops_after_a_near_tie_fail_unless_the_reference_has_them_too(loops, theirs, fails):
    def answers(count, first):
        def steps_of(prompt):
            tie = {"chosen": first, "logprob": -0.7, "top": {"a": -0.7, "b": -0.71}}
            return [step(prompt), tie, *([step("!")] * 20 if prompt < count else said(prompt))]

        return [
            answer("outputs", prompt, steps_of(prompt), 0, engine, "!" * 20)
            for prompt in range(8)
            for engine in (0, 1)
        ]

    run, reference = (
        recording(*answers(*one), prompts=8, reference="eager")
        for one in ((loops, "a"), (theirs, "b"))
    )
    run.part = lambda name: reference if name == "reference" else None
    found, message = outcome(run)
    assert (found == "failed", "as the reference's do not" in message) == (fails, fails)
