"""Production-like scenarios on real vLLM, with small real models."""

import json
import subprocess

import pytest
from ruamel.yaml import YAML

from fixtures.adapters import write_adapter
from tests.support import ALL_PASSED, COMMAND, REPOSITORY, events

pytestmark = pytest.mark.real_vllm

KEY = "sk-un1que-9f27c4"
SMOLLM2 = {"hidden_size": 576, "num_hidden_layers": 30}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOOR", KEY)

    def run(scenario, version, *options):
        YAML().dump(scenario, tmp_path / "own.yaml")
        options += ("--vllm", f"community-cpu:{version}", "--device", "cpu")
        done = subprocess.run(  # without a timeout, since it may have to wait for its lease
            [COMMAND, "run", "own.yaml", "--json", *options], capture_output=True, text=True
        )
        print(done.stderr)
        kept = [file.read_bytes() for file in tmp_path.glob("results/**/*") if file.is_file()]
        assert KEY.encode() not in b"".join([*kept, (done.stdout + done.stderr).encode()])
        (attempt,) = json.loads(done.stdout)["attempts"]
        return attempt["verdict"], next(tmp_path.glob(f"results/*/{attempt['folder']}"))

    return run


def production(folder, scale, speculates):
    """The catalogue's, in a container of its own, with a secret key and a mounted adapter."""
    scenario = YAML(typ="safe").load(REPOSITORY / "scenarios/production.yaml")
    ngram = scenario.pop("variants")["ngram"]["args"]
    write_adapter(folder / "shelf/own", SMOLLM2, scale)
    (folder / "shelf/start.sh").write_text('exec vllm serve "$@"\n')
    scenario["container"] = {"user": "1000:1000", "ipc": "host"}
    scenario["container"]["entrypoint"] = ["sh", "/srv/shelf/start.sh"]
    scenario["timeouts"] = {"stall": "5m"}  # the first log-probabilities make vLLM compile C++
    scenario["mounts"] = ["./shelf:/srv/shelf"]
    scenario["args"] |= {"api-key": "${DOOR}", "enable-lora": True} | (ngram if speculates else {})
    scenario["args"]["lora-modules"] = ["own=/srv/shelf/own"]
    scenario["args"]["max-loras"] = 2  # on the CPU, requests without an adapter get the last slot's
    scenario["load"]["mix"].append({"adapter": "own"})
    return scenario


@pytest.mark.usefixtures("docker_client")
def test_json_tools_an_adapter_and_speculation_pass_in_a_container(run, tmp_path):
    verdict, folder = run(production(tmp_path, 0.1, True), "0.32.0", "--runtime", "docker")
    assert (verdict["outcome"], verdict["checks"]) == ("passed", ALL_PASSED)
    requests = events(folder, "request")
    assert {request["mix"] for request in requests if request["stage"] == "load"} == {0, 1, 2, 3}
    assert requests[-1]["accepted"] > 0


def test_an_adapter_of_zeros_is_the_only_failure_without_a_container(run, tmp_path):
    scenario = production(tmp_path, 0, False)
    del scenario["load"]["mix"][2]["tools"][0]["strict"]  # this release needs none
    verdict, folder = run(scenario, "0.19.1")
    assert verdict["root_cause"]["message"].startswith("the adapter own has no effect")
    assert verdict["other_failures"] == []
    assert "'api_key': ['${DOOR}']" in (folder / "combined.log").read_text()


def test_a_picture_changes_the_answer(run):
    args = {"max-model-len": 1024, "max-num-batched-tokens": 1024, "max-num-seqs": 4}
    args |= {"limit-mm-per-prompt": {"image": 1}}
    args |= {"mm-processor-kwargs": {"do_image_splitting": False}}
    scenario = {
        "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "args": args,
        "env": {"VLLM_API_KEY": "${DOOR}"},
        "timeouts": {"stall": "3m"},
        "load": {"requests": 2, "api": "chat", "mix": [{}, {"image": True}]},
    }
    verdict, folder = run(scenario, "0.32.0")
    assert (verdict["outcome"], verdict["checks"]) == ("passed", ALL_PASSED)
    assert sum(request["stage"] == "control" for request in events(folder, "request")) == 4
