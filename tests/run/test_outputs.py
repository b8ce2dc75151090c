"""Outputs against a reference, and NaN."""

import json

import pytest

from fixtures.bundles import make_environment
from tests.support import ALL_PASSED, cause, failed_checks

pytestmark = pytest.mark.usefixtures("_short_waits")


@pytest.fixture
def run(bench):
    """With a model whose weights pass for real."""
    (bench.folder / "model").mkdir()
    (bench.folder / "model/config.json").write_text('{"num_experts": 8}')

    def run(faults, reference="one_rank", tolerance=0.5, **keys):
        outputs = {
            "reference": reference,
            "tokens": 4,
            "prompts": ["a", "b"],
            "tolerance": tolerance,
            "under_load": "off",  # its probes would tell a wrong engine before the reference does
        }
        return bench.run(faults, model="../model", outputs=outputs, **keys)

    return run


@pytest.mark.parametrize("entrypoint", ["serve", "offline"])
@pytest.mark.slow
def test_the_same_outputs_pass_and_others_fail(run, entrypoint):
    attempt = run("", entrypoint=entrypoint)
    assert (attempt.verdict.checks, attempt.verdict.outputs.tokens) == (ALL_PASSED, 16)
    reference = json.loads((attempt.folder / "reference/manifest.json").read_text())
    assert reference["topology"]["dp"] == 1

    attempt = run("second-engine wrong-token", entrypoint=entrypoint)
    assert (cause(attempt)[0], failed_checks(attempt)) == ("wrong-output", {"load"})
    assert attempt.verdict.root_cause.message.endswith(
        "2 of 4 answers, first for prompt 1 on DP engine 1: "
        "token 2 has the id 202, not 102, with log-probabilities 2.90 apart"
    )


@pytest.mark.slow
def test_a_near_tie_ends_the_comparison_of_its_answer(run):
    verdict = run("parallel near-tie").verdict
    assert (verdict.outcome, verdict.outputs.near_ties, verdict.outputs.tokens) == ("passed", 4, 8)


@pytest.mark.slow
@pytest.mark.parametrize(("tolerance", "outcome"), [(0.5, "failed"), (1, "passed")])
def test_the_same_token_with_another_probability(run, tolerance, outcome):
    assert run("parallel drift", tolerance=tolerance).verdict.outcome == outcome


@pytest.mark.slow
def test_eager_mode_as_the_reference(run, simulate_gpus):
    simulate_gpus(2)
    assert (
        cause(run("graphs wrong-token", "eager", options={"device": "cuda"}))[0] == "wrong-output"
    )
    assert "itself" in run("graphs wrong-token", "eager").verdict.reason


@pytest.mark.slow
def test_another_version_as_the_reference(run, bench):
    make_environment(bench.folder / "old", "0.30.0")
    assert cause(run("in-0.32.0 wrong-token", "python:../old"))[0] == "wrong-output"

    attempt = run("in-0.30.0 nan", "python:../old")
    assert (attempt.verdict.outcome, attempt.verdict.part) == ("error", "reference")

    attempt = run("", "python:../missing")
    assert (attempt.verdict.outcome, "nodes" in attempt.manifest) == ("error", False)


def test_the_vllm_under_test_is_no_reference(run, bench):
    assert "under test itself" in run("", f"python:{bench.double}").verdict.reason


@pytest.mark.slow
def test_a_reference_that_is_sure_of_nothing_passes_nothing(run):
    verdict = run("parallel unsure").verdict
    assert (verdict.outcome, verdict.checks["load"]) == ("error", "error")


@pytest.mark.slow
@pytest.mark.parametrize("entrypoint", ["serve", "offline"])
def test_nan_needs_no_reference(bench, entrypoint):
    attempt = bench.run("second-engine nan", outputs=True, entrypoint=entrypoint)
    assert attempt.verdict.root_cause.message.startswith("log-probabilities are NaN; in 8 of 16")
    assert "NaN" not in (attempt.folder / "events.jsonl").read_text()


def test_answers_without_log_probabilities_do_not_pass(run):
    attempt = run("no-logprobs")
    assert (cause(attempt)[0], (attempt.folder / "reference").exists()) == ("wrong-output", False)


def test_a_stand_in_with_dummy_weights_is_a_skip(run):
    assert "dummy weights" in run("", stand_in="tiny-moe").verdict.reason
