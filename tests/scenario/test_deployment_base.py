"""A scenario that extends a deployment file."""

import json
import shutil
import zipfile

import pytest

from harness.scenario.cases import load_cases
from harness.scenario.document import ScenarioError
from harness.scenario.identity import keys_for_history, keys_for_journal
from harness.scenario.recognition import is_surely_scenario

SECRET = "s3cret-0f-the-file"
COMPOSE = f"""
services:
  llm:
    image: registry.example.com/ml/vllm:7
    volumes: ["./templates:/templates"]
    environment: [NCCL_ALGO=Ring, HF_TOKEN={SECRET}]
    command: tiny-dense -tp ${{SHARDS:-2}} --max-num-seqs 7 --chat-template /templates/a --port 81
  db:
    image: postgres
    environment: [POSTGRES_PASSWORD={SECRET}]
"""


@pytest.fixture
def extending(tmp_path):
    def write(scenario="extends: ../deploy/compose.yaml", compose=COMPOSE, root=tmp_path):
        (root / "deploy/templates").mkdir(parents=True, exist_ok=True)
        (root / "deploy/compose.yaml").write_text(compose)
        (root / "own").mkdir(exist_ok=True)
        (root / "own/prod.yaml").write_text(scenario)
        return root / "own/prod.yaml"

    return write


def test_the_file_is_read_each_time_and_the_scenario_adds_to_it(extending):
    own = "extends: ../deploy/compose.yaml\nargs: {max_num_seqs: 9}\n"
    own += "load: {requests: 3}\nmode: [eager, graph]"
    eager, _ = load_cases(extending(own))
    assert (eager.id, eager.scenario.parallel.tp) == ("prod[eager]", 2)
    assert eager.scenario.args == {"max-num-seqs": 9, "chat-template": "/templates/a"}
    assert eager.scenario.mounts == ["./../deploy/templates:/templates"]
    assert eager.scenario.container.image == "registry.example.com/ml/vllm:7"
    assert load_cases(extending(own, COMPOSE.replace(":-2", ":-4")))[0].scenario.parallel.tp == 4
    assert is_surely_scenario(extending())


def test_history_and_journals_follow_the_settings_and_not_the_text(extending, tmp_path):
    def identity(compose, folder):
        (case,) = load_cases(extending(compose=compose, root=tmp_path / folder))
        return keys_for_history(case.scenario), keys_for_journal(case.scenario)

    first = identity(COMPOSE, "a")
    assert identity(COMPOSE.replace("81", "82") + "# a remark", "b") == first
    changed = identity(COMPOSE.replace("Ring", "Tree"), "c")
    assert [one == other for one, other in zip(first, changed, strict=True)] == [False, False]


@pytest.mark.parametrize(
    ("old", "new", "cause", "fix"),
    [
        (
            ":-2",
            "",
            "--tensor-parallel-size: the text does not give $SHARDS",
            "}\nparallel: {tp: 2}",
        ),
        (":-2", "", "extends.set", ", set: {SHARDS: 2}}"),
        (":-2", "", "$SHARDS", "}\nmatrix: {parallel.tp: [2]}"),
        ("Ring", "$ALGO", "NCCL_ALGO", "}\nenv: {NCCL_ALGO: null}"),
        ("tiny-dense", "$M", "the model", "}\nmodel: tiny-dense"),
        ("    volumes", "    env_file: no.env\n    volumes", "no.env", ", ignore: [no.env]}"),
        (
            "image: postgres",
            "image: vllm/vllm-openai\n    command: c/d",
            "2 deployments",
            ", nth: 1}",
        ),
    ],
)
def test_what_is_open_is_refused_until_the_scenario_settles_it(extending, old, new, cause, fix):
    start, compose = "extends: {file: ../deploy/compose.yaml", COMPOSE.replace(old, new)
    with pytest.raises(ScenarioError) as refusal:
        load_cases(extending(start + "}\nargs: {max-num-seqs: 9}\nenv: {A: 1}", compose))
    assert cause in str(refusal.value)
    assert "prod.yaml:1" in str(refusal.value)
    (case,) = load_cases(extending(start + fix, compose))
    assert (case.scenario.parallel.tp, case.scenario.model.name) == (2, "tiny-dense")


@pytest.mark.parametrize(
    ("more", "base", "cause"),
    [
        ("", "kind: Service\napiVersion: v1\n", "no file that deploys vLLM; it seems to be Kub"),
        ("", "model: a/b\nparalel: {tp: 2}\n", "unknown key 'paralel'"),
        ("", "model: a/b\nmode: eager\nmax-model-len: 9\n", "unknown key 'max-model-len'"),
        (", set: {A: 1}", "model: a/b\n", "is a scenario"),
        (", set: {SHARD: 1}", COMPOSE, "SHARD is given a value"),
        (", nth: first", COMPOSE, "extends.nth: write it as"),
        (", sets: {}", COMPOSE, "did you mean 'set'"),
    ],
)
def test_mistakes(extending, more, base, cause):
    with pytest.raises(ScenarioError, match=cause):
        load_cases(extending(f"extends: {{file: ../deploy/compose.yaml{more}}}", base))


@pytest.mark.slow
def test_a_recording_keeps_what_was_read_and_outlives_the_file(
    extending, on_double, ask, bench, tmp_path
):
    compose = COMPOSE.replace(" --chat-template /templates/a", "")
    compose = compose.replace("NCCL_ALGO=Ring", "'DOUBLE_FAULTS=exception:1:load'")
    (attempt,) = on_double("run", extending(compose=compose)).attempts
    (folder,) = {one.resolve() for one in bench.folder.glob(f"results/*/{attempt['folder']}")}
    base = json.loads((folder / "manifest.json").read_text())["base"]
    assert ([*base["files"]], base["keys"]["parallel"]) == (["../deploy/compose.yaml"], {"tp": 2})
    assert "HF_TOKEN: a secret" in base["left_out"]
    assert not any(SECRET.encode() in one.read_bytes() for one in folder.rglob("*.*"))
    shutil.rmtree(tmp_path / "deploy")
    (again,) = ask("run", folder).attempts
    assert again["verdict"]["root_cause"]["kind"] == "python-exception"
    with zipfile.ZipFile(ask("bundle", folder).bundle) as bundle:
        scenario = bundle.read("scenario.yaml").decode()
    assert ("extends" in scenario, "max-num-seqs: 7" in scenario) == (False, True)
