"""Real lm-eval, from the package index, against the test double."""

import select
import socket

import pytest

from harness.targets import lm_eval
from tests.support import REPOSITORY, events

pytestmark = pytest.mark.real_vllm

KEY = "a-key-for-this-server"


@pytest.fixture(scope="module")
def installed():
    return lm_eval.lm_eval_command()


@pytest.fixture
def on_the_double(installed, bench, monkeypatch):
    """Runs real lm-eval against the double, which answers " w" for each token."""
    monkeypatch.setattr(lm_eval, "lm_eval_command", lambda: installed)
    (bench.folder / "model").mkdir()
    (bench.folder / "model/config.json").write_text('{"num_experts": 8}')
    (bench.folder / "w.jsonl").write_text('{"start": "Say it once more:", "next": "w w w"}\n' * 20)

    def run(faults="", edit=("", ""), **accuracy):
        text = (REPOSITORY / "fixtures/tasks/continue.yaml").read_text()
        (bench.folder / "w.yaml").write_text(text.replace("sequences", "w").replace(*edit))
        accuracy = {"task": "../w.yaml", "min_score": 0.9} | accuracy
        keys = {"load": {"prompt_tokens": 2}, "args": {"api-key": KEY}}
        return bench.run(faults, model="../model", accuracy=accuracy, **keys)

    return run


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"task": "gsm8l"}, "no such task; did you mean 'gsm8k'?"),
        ({"metric": "acc"}, "no metric acc; it has exact_match,trimmed"),
        ({"edit": ("w.jsonl", "gone.jsonl")}, "gone.jsonl"),
        ({"edit": ("{{start}}", "{{strat}}")}, "'strat' is undefined"),
        ({"edit": ("higher_is_better: true", "higher_is_better: false")}, "is no mean of scores"),
    ],
)
def test_a_mistake_in_the_task_costs_no_launch(on_the_double, keys, words):
    attempt = on_the_double(**keys)
    assert (attempt.verdict.outcome, events(attempt.folder, "placed")) == ("error", [])
    assert words in attempt.verdict.root_cause.message


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_failed_request_is_not_retried_and_shows_no_key(on_the_double, concurrency):
    attempt = on_the_double("http-500", concurrency=concurrency)
    assert attempt.verdict.root_cause.message.startswith("a request of lm-eval failed")
    assert "EngineCore encountered an issue" in attempt.verdict.root_cause.message
    assert events(attempt.folder, "accuracy")[0]["responses"]["5xx"] <= 2 * concurrency
    assert not any(KEY.encode() in file.read_bytes() for file in attempt.folder.rglob("*.*"))


def test_a_task_of_ones_own_asks_nothing_of_the_network(on_the_double, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "https_proxy", "HF_ENDPOINT"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        verdict = on_the_double(concurrency=1, timeout=200).verdict
        assert select.select([proxy], [], [], 0)[0] == []
    assert (verdict.outcome, verdict.scores[0].value) == ("passed", 1)


def test_a_group_is_scored_through_the_chat_api(on_the_double, bench):
    (bench.folder / "all.yaml").write_text("group: both\ntask: [continue, again]\n")
    (bench.folder / "again.yaml").write_text("include: w.yaml\ntask: again\n")
    keys = {"chat": True, "num_fewshot": 1, "limit": 18, "gen_kwargs": {"top_p": 1}}
    verdict = on_the_double(task="../all.yaml", **keys).verdict
    assert verdict.outcome == "passed", verdict.root_cause
    assert (verdict.scores[0].value, verdict.scores[0].samples) == (1, 36)
