"""The checks of steps, on a recording of real vLLM and on what it would be with a fault."""

from copy import deepcopy

import pytest

from fixtures.edited import Edited
from harness.core.recording.format import Event
from tests.support import ALL_PASSED, REPOSITORY

ABORT, WAIT, RESET, KEEP, RELOAD, ZEROING = 0, 2, 4, 5, 6, 9  # the steps' numbers
REJECTED = "error in mid-stream: Generation is paused. Please retry after it resumes."
OPEN_TEXT = "The text of requests that were open during a step is not compared"
UNSEEN = (
    "vLLM does not log a reload on 1 of 2 ranks, so a skip there is not seen; "
    "it would be with reset_weights before the reload"
)


@pytest.fixture
def run():
    return Edited(REPOSITORY / "fixtures/recordings/cpu-0.32.0-tp2-steps")


def step(run, number):
    return run.all("step")[number].fields


def requests(run, **labels):
    return [r.fields for r in run.all("request") if labels.items() <= r.fields.items()]


def load(run, pattern):
    return requests(run, stage="load", pattern=pattern)


def test_healthy_steps_pass_with_their_figures(run):
    verdict = run.verdict()
    assert (verdict.checks, verdict.evidence_notes) == (ALL_PASSED, [OPEN_TEXT, UNSEEN])
    met = [(one.step, one.open_requests, one.aborted) for one in verdict.steps]
    assert (met[ABORT], met[WAIT]) == (("pause: abort", 4, 4), ("pause: wait", 4, 0))
    assert (met[RELOAD], round(verdict.steps[RELOAD].seconds, 1)) == (("reload_weights", 4, 0), 7.4)


def keep_in_place_of(run, mode):
    for event in (run.all("step-began")[KEEP], run.all("step")[KEEP]):
        event.fields["step"] = {"pause": mode}


def flip_a_token(run):
    answer = requests(run, purpose="outputs", steps=KEEP + 3)[0]["logprobs"][0]
    answer["logprob"] -= 1


FAULTS = {
    "a request's finish reason is abort": [
        lambda run: load(run, 1)[0].update(finish_reason="abort"),  # in a pause that waits
        lambda run: load(run, 3)[0].update(finish_reason="abort"),  # that keeps
        lambda run: load(run, 4)[0].update(finish_reason="abort"),  # after one that aborts
    ],
    "a request failed: it broke": [lambda run: load(run, 0)[0].update(error="it broke")],
    # This release queues them.
    "Generation is paused": [lambda run: requests(run, purpose="held")[0].update(error=REJECTED)],
    "says that it is not paused": [lambda run: step(run, ABORT).update(states=[False])],
    "API server 1 says that it is still": [lambda run: step(run, 1).update(states=[False, True])],
    "a new request got tokens": [
        lambda run: requests(run, purpose="held")[0].update(first_token_seconds=0.1)
    ],
    "open streams got 3 chunks": [lambda run: step(run, KEEP + 2).update(chunks_meanwhile=3)],
    "did not abort open requests": [lambda run: keep_in_place_of(run, "abort")],
    "did not wait for open requests": [lambda run: keep_in_place_of(run, "wait")],
    "the step reset_prefix_cache did not clear": [
        lambda run: requests(run, purpose="cleared", steps=RESET + 1)[0].update(cached_tokens=128)
    ],
    "the step pause did not clear": [
        lambda run: requests(run, purpose="cleared")[0].update(cached_tokens=128)
    ],
    "the step reset_weights has no effect": [lambda run: step(run, ZEROING).update(changed=0)],
    "no rank has logged a reload": [lambda run: run.without_lines("weights took 7.33")],
    "after [pause: keep, reload_weights, resume] during load 4, in 1 of 12": [flip_a_token],
    "not on record: 4 steps": [
        lambda run: requests(run, purpose="outputs")[-1].update(purpose="cached")
    ],
}


@pytest.mark.parametrize(
    ("words", "fault"), [(words, fault) for words, own in FAULTS.items() for fault in own]
)
def test_no_more_is_excused_than_a_mode_allows_and_each_step_needs_its_proof(run, words, fault):
    fault(run)
    verdict = run.verdict()
    assert (verdict.outcome, words in verdict.root_cause.message) == ("failed", True)


def test_a_newer_release_has_to_reject_new_requests_unless_it_keeps_them(run):
    run.manifest["target"]["version"] = "0.33.0"
    assert "did not reject new requests" in run.verdict().root_cause.message
    held = requests(run, purpose="held")
    for request in (held[0], held[1], held[3]):
        request.update(error=REJECTED, first_token_seconds=None)
    assert run.verdict().checks["load"] == "passed"
    held[2].update(error=REJECTED, first_token_seconds=None)
    assert run.verdict().checks["load"] == "failed"


def test_a_step_that_met_no_request_or_no_cached_prompt_does_not_pass(run):
    for request in load(run, 0):
        request.update(finish_reason="length", tokens=request["asked"], received=None)
    for request in requests(run, purpose="cached"):
        request.pop("cached_tokens", None)
    verdict = run.verdict()
    assert (verdict.outcome, verdict.is_unchecked) == ("error", True)
    said = [cause.message for cause in verdict.causes] + verdict.evidence_notes
    assert ("met no open request" in str(said), "no cache hit even" in str(said)) == (True, True)


def finish(request, tokens, **fields):
    request.update(finish_reason="length", asked=tokens, tokens=tokens, chunks=tokens, **fields)
    request["received"] = None


@pytest.mark.parametrize(
    ("tokens", "earlier", "outcome"),
    [(256, 0, "failed"), (8, 0, "error"), (256, 0.5, "error")],
    ids=["ran on", "had few tokens left", "ended within the call's latency"],
)
def test_an_abort_fails_if_its_requests_clearly_ran_on(run, tokens, earlier, outcome):
    for request in load(run, 0):
        last = request["last_token_seconds"] - earlier
        finish(request, tokens, first_token_seconds=0.58, last_token_seconds=last)
    verdict = run.verdict()
    words = "did not abort open requests" if outcome == "failed" else "met no open request"
    assert (verdict.outcome, words in verdict.root_cause.message) == (outcome, True)
    assert ("met no open request" in str(verdict)) == (outcome == "error")


@pytest.mark.parametrize(
    ("engine", "later", "has_failed"),
    [(1, 0.6, True), (1, 0, False), (0, 0.6, False), (None, 0.6, False)],
)
def test_an_abort_on_one_engine_does_not_vouch_for_another(run, engine, later, has_failed):
    for request in load(run, 0):
        request["engine"] = 0
    own = load(run, 0)[0]
    finish(own, 256, engine=engine, last_token_seconds=own["last_token_seconds"] + later)
    assert ("1 on DP engine 1 ran to the end" in str(run.verdict())) == has_failed
    assert (run.verdict().outcome == "failed") == has_failed


@pytest.fixture
def dp2():
    """Two DP engines on one node, and an adapter that moves log-probabilities by up to 0.39."""
    run = Edited(REPOSITORY / "fixtures/recordings/unhealthy/cpu-0.32.0-dp2-weak-adapter")
    run.manifest["scenario"]["outputs"]["tolerance"] = 0.1
    return run


def test_each_engine_of_a_node_has_to_log_its_reload(dp2):
    verdict = dp2.verdict()
    assert (verdict.checks, verdict.evidence_notes) == (ALL_PASSED, [OPEN_TEXT])
    dp2.without_lines("processing weights took 0.53")
    assert dp2.verdict().root_cause.message.endswith("rank 1 has not logged a reload")


def test_a_weak_adapter_counts_only_under_a_lower_tolerance(dp2):
    dp2.manifest["scenario"]["outputs"]["tolerance"] = 0.5
    assert "0.39 apart; if it is that weak, lower" in dp2.verdict().root_cause.message


def test_no_tolerance_lets_rounding_pass_for_an_adapters_effect(dp2):
    dp2.manifest["scenario"]["outputs"]["tolerance"] = 0
    for answer in requests(dp2, purpose="adapter", engine=1):
        (plain,) = requests(dp2, purpose="baseline", engine=1, prompt=answer["prompt"])
        answer |= {"logprobs": deepcopy(plain["logprobs"]), "text": plain["text"]}
        answer["logprobs"][0]["logprob"] -= 1e-7
    assert "on DP engine 1 are the base model's" in dp2.verdict().root_cause.message


def test_a_reload_of_weights_that_were_gone_is_shown_on_every_rank(run):
    for event in (run.all("step-began")[RELOAD], run.all("step")[RELOAD]):
        event.fields.update(step="reset_prefix_cache")
    assert UNSEEN not in run.verdict().evidence_notes


def test_an_adapter_of_during_is_noted_as_not_compared(run):
    for event in (run.all("step-began")[RESET], run.all("step")[RESET]):
        event.fields["step"] = {"load_adapter": "own=./own"}
    assert "while an adapter of `during` is loaded" in run.verdict().evidence_notes[1]


def test_a_hang_names_its_step_and_a_known_failure_lists_those_never_taken(run):
    began = run.all("step-began")[RELOAD].time
    later = ("step", "step-began", "request", "pattern-done", "load-done", "idle", "cpu-wait")
    run.events[:] = [e for e in run.events if e.time <= began or e.kind not in later]
    run.events.append(Event(began + 9, "gave-up", {"stage": "load", "seconds": 9, "unfinished": 4}))
    run.events.sort(key=lambda event: event.time)
    verdict = run.expects(kind="hang", message="the step reload_weights did not return").verdict()
    assert verdict.expected
    assert "7 steps, from pause on" in verdict.evidence_notes[-1]
