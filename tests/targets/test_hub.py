"""Model downloads, with the real hub client against a small hub on loopback."""

import json

import pytest

from fixtures.hub import COMMIT, Hub
from harness.targets.hub import files_to_fetch
from tests.support import ABOUT_FETCHING, events, execute


@pytest.fixture
def run(bench, serve, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", serve(Hub))

    def run(model, **keys):
        bench.scenario(model=model, **keys)
        done = execute(*bench.command("run", "case", "--json"))
        run.progress = done.stderr
        return json.loads(done.stdout)["attempts"][0]["verdict"]

    return run


@pytest.mark.slow
def test_a_model_is_fetched_once_and_its_commit_recorded(bench, run, monkeypatch):
    assert run("a/open")["outcome"] == "passed"
    (manifest,) = bench.folder.glob("results/*/case/manifest.json")
    assert json.loads(manifest.read_text())["model"]["revision"] == COMMIT
    fetched = {file.name for file in bench.folder.glob("hub/hub/*/snapshots/*/*")}
    assert fetched == {"config.json", "adapter_config.json", "model.safetensors"}
    assert run.progress.count("Fetching") == run.progress.count("Fetching a/open (") == 1
    assert run("a/open")["outcome"] == "passed"
    assert not ABOUT_FETCHING.search(run.progress)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert run("a/open")["outcome"] == "passed"


@pytest.mark.slow
def test_a_gated_model_is_an_error_until_there_is_a_token(run, monkeypatch):
    verdict = run("a/gated")
    assert verdict["outcome"] == "error"
    assert "it is gated" in verdict["root_cause"]["message"]
    monkeypatch.setenv("HF_TOKEN", "hf_letmein123")
    assert run("a/gated")["outcome"] == "passed"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "args"),
    [
        ("adapter", {"lora-modules": ["sql=a/gated"]}),
        ("draft model", {"speculative-config": {"model": "a/gated"}}),
    ],
)
def test_a_gated_companion_is_an_error_before_any_device(bench, run, monkeypatch, role, args):
    message = run("a/open", args=args)["root_cause"]["message"]
    assert f"cannot fetch the {role} a/gated: it is gated" in message
    assert events(next(bench.folder.glob("results/*/case")), "placed") == []
    monkeypatch.setenv("DOOR", "hf_letmein123")
    assert run("a/open", args=args, env={"HF_TOKEN": "${DOOR}"})["outcome"] == "passed"
    logs = "".join(log.read_text() for log in bench.folder.glob("results/*/case/combined.log"))
    assert f"models--a--gated/snapshots/{COMMIT}" in logs


@pytest.mark.slow
def test_a_model_that_cannot_fit_the_cpu_is_skipped(run):
    assert "give the scenario a stand_in" in run("a/huge")["reason"]


def test_which_files_are_fetched():
    names = ["config.json", "a.bin", "original/a.pth", "onnx/a.onnx", "tokenizer.model"]
    assert files_to_fetch(names, with_weights=True) == ["config.json", "tokenizer.model", "a.bin"]
    assert files_to_fetch(names, with_weights=False) == ["config.json", "tokenizer.model"]
