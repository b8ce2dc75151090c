"""Importing deployment files. The labels in fixtures/launches/expected.jsonl are model-labelled."""

import json
import shlex
import tempfile
from io import BytesIO
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.analysis.log_files.source import Source
from harness.repro.importing.report import read_report
from harness.scenario.cases import load_cases
from harness.scenario.importing.draft import Draft
from harness.scenario.writing import as_yaml
from tests.support import REPOSITORY

LAUNCHES = REPOSITORY / "fixtures/launches"
ROWS = [json.loads(line) for line in (LAUNCHES / "expected.jsonl").read_text().splitlines()]
DEFAULTS = {"dp": 1, "tp": 1, "pp": 1, "ep": False}


def drafted(text, name, folder, **values):
    return Draft(read_report(Source(name, BytesIO(text.encode())), folder, None, values), None)


def part_of(keys, expected):
    if not isinstance(expected, dict):
        return keys
    return {
        key: part_of((keys or {}).get(key, DEFAULTS.get(key)), v) for key, v in expected.items()
    }


@pytest.mark.parametrize("row", ROWS, ids=lambda row: Path(row["file"]).name)
def test_each_kind_of_file_gives_its_scenario(row, tmp_path):
    file = LAUNCHES / row["file"]
    draft = drafted(file.read_text(), file.name, file.parent)
    keys = draft.keys | {"model": draft.keys["model"]["name"]}
    assert part_of(keys, row["scenario"]) == row["scenario"]
    assert {*row.get("has_args", ())} <= draft.keys["args"].keys() - {*row.get("no_args", ())}
    assert not draft.keys["args"].keys() & {*row.get("no_args", ())}
    assert bool(draft.gaps or draft.missing) == bool(row.get("exit", draft.gaps or draft.missing))
    (tmp_path / "own.yaml").write_text(as_yaml(draft.keys))
    assert len(load_cases(tmp_path / "own.yaml")) == 1


OPEN = "@OPEN@"  # a variable that nothing sets
FLAGS = {
    "max-num-seqs": "7",
    "dtype": "auto",
    "port": "81",
    "download-dir": "/x",
    "seed": "5",
    "tensor-parallel-size": "4",
    "pipeline-parallel-size": "3",
    "data-parallel-size": "2",
    "chat-template": "/data/t",
    "api-key": "k3y-k3y-k3y",
    "my-plugins": "on",
    "revision": "r9",
    "prefill-context-parallel-size": "2",
    "hf-overrides": '{"a": 1}',
    "master-port": "82",
    **dict.fromkeys(("disable-log-stats", "enable-expert-parallel", "enforce-eager"), ""),
}
VARIABLES = {
    "NCCL_ALGO": "Ring",
    "MY_OWN": "a b",
    "HF_HOME": "/hf",
    "CUDA_VISIBLE_DEVICES": "0",
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "MY_PASSWORD": "pa55-pa55",
}
# These say nothing about what is tested, or are for whoever runs the scenario to set.
MAY_BE_OPEN = {"port", "download-dir", "master-port", "api-key"}
MAY_BE_OPEN |= {"HF_HOME", "CUDA_VISIBLE_DEVICES", "MY_PASSWORD", "VLLM_LOGGING_LEVEL"}
AS_KEYS = {
    **{
        f"{long}-parallel-size": ("parallel", f"{long[0]}p")
        for long in ("tensor", "data", "pipeline")
    },
    "enable-expert-parallel": ("parallel", "ep"),
    "revision": ("model", "revision"),
}


def some_of(entries):
    values = {k: st.sampled_from([v, v, v, v and OPEN]) for k, v in entries.items()}
    return st.fixed_dictionaries({}, optional=values)


def written(form, words, env, mounts, image, nodes):
    """Returns a file's name and text, and which of the mounts, image and nodes it can hold."""
    line = shlex.join(words).replace(OPEN, '"$OPEN"')
    pairs = [shlex.quote(f"{k}={v}").replace(OPEN, "$OPEN") for k, v in env.items()]
    binds = [f"/host{place}:{place}" for place in mounts]
    if form == "docker":
        options = [*(f"-e {one}" for one in pairs), *(f"-v {one}" for one in binds)]
        return "run.sh", f"docker run {' '.join(options)} {image} {line}", {"image"}
    if form == "sbatch":
        lines = ["#!/bin/sh", f"#SBATCH --nodes={nodes}", *(f"export {one}" for one in pairs)]
        options = f"--container-image={image} --container-mounts={','.join(binds)}"
        return "job", "\n".join([*lines, f"srun {options} vllm serve {line}"]), {"image", "nodes"}
    if form == "compose":
        service = {"image": image, "command": words, "environment": env, "volumes": binds}
        text = json.dumps({"services": {"llm": service}}).replace(OPEN, "${OPEN}")
        return "c.yaml", text, {"image"}
    container = {"image": image, "command": ["vllm", "serve"], "args": words}
    container["env"] = [{"name": name, "value": value} for name, value in env.items()]
    container["volumeMounts"] = [{"name": place, "mountPath": place} for place in mounts]
    volumes = [{"name": place, "hostPath": {"path": f"/host{place}"}} for place in mounts]
    template = {"size": nodes, "workerTemplate": {"containers": [container], "volumes": volumes}}
    group = {"kind": "LeaderWorkerSet", "spec": {"leaderWorkerTemplate": template}}
    return "l.yaml", json.dumps(group).replace(OPEN, "$(OPEN)"), {"image", "nodes"}


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(["docker", "sbatch", "compose", "pods"]),
    some_of(FLAGS),
    some_of(VARIABLES),
    st.lists(st.sampled_from(["/data", "/logs", "/tmp", "/root/.cache", "/a/fix.py"]), unique=True),
    st.sampled_from(["vllm/vllm-openai:v0.26.0", "corp.example/vllm:7"]),
    st.integers(1, 5),
)
@pytest.mark.slow
def test_nothing_is_dropped_without_a_word(form, flags, env, mounts, image, nodes):
    words = ["a/b", *(w for name, value in flags.items() for w in (f"--{name}", value) if w)]
    name, text, holds = written(form, words, env, mounts, image, nodes)
    with tempfile.TemporaryDirectory() as folder:
        draft = drafted(text, name, Path(folder))
    keys = draft.keys
    unresolved = {gap.name.removeprefix("--") for gap in draft.gaps}
    listed = {note.partition(": ")[0].removeprefix("--") for note in draft.left_out} | unresolved
    kept = keys["args"].keys() | keys["env"].keys() | ({"seed"} & keys.keys())
    kept |= {flag for flag, (section, key) in AS_KEYS.items() if key in keys[section]}
    kept |= {"enforce-eager"} if keys.get("mode") == "eager" else set()
    kept |= {mount.partition(":")[2] for mount in keys.get("mounts", ())}
    assert {*flags, *env, *mounts} <= kept | listed
    assert keys["container"]["image"] == image
    if "nodes" in holds and keys.get("nodes", 1) != nodes:
        assert any(name.endswith("nodes") for name in listed)
    assert {
        name for name, value in (flags | env).items() if value == OPEN
    } <= unresolved | MAY_BE_OPEN
    assert "k3y" not in str([keys, draft.left_out, draft.gaps]).replace("pa55", "k3y")


def test_values_close_what_the_text_leaves_open(ask, tmp_path):
    (file := tmp_path / "run.sh").write_text('vllm serve "$1" -tp $(( GPUS / 2 )) --seed ${S:-1}')
    found = ask("import", file)
    assert (found.code, found.missing) == (1, ["topology", "model"])
    assert "--tensor-parallel-size: the text does not give $GPUS" in found.unresolved
    assert "--set GPUS=… --set 1=…" in found.progress
    found = ask("import", file, "--set", "GPUS=8", "--set", "1=a/b", "--set", "S=3")
    assert (found.code, found.unresolved) == (0, [])
    assert "model: a/b\nparallel: {tp: 4}\n" in found.scenario
    assert "seed: 3" in found.scenario
    for setting, cause in (("GPU=8", "does not leave it open"), ("GPUS", "NAME=VALUE")):
        found = ask("import", file, "--set", setting)
        assert (found.code, cause in found.progress) == (2, True)


def test_compose_reads_the_files_beside_it_and_not_this_shell(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDS", "8")
    (tmp_path / ".env").write_text("SHARDS=2\nexport NAME='a/b' # the model\n")
    (tmp_path / "llm.env").write_text("A=${NAME}\nB='${NAME}'\nC=file\nHF_TOKEN=abcdefgh1234\n")
    (tmp_path / "compose.override.yaml").write_text("services: {llm: {environment: [C=own]}}")
    text = (
        "services:\n llm: {image: vllm/vllm-openai, env_file: llm.env, command: $NAME -tp $SHARDS}"
    )
    draft = drafted(text, "compose.yaml", tmp_path)
    assert (draft.keys["parallel"], draft.gaps) == ({"tp": 2}, [])
    assert draft.keys["env"] == {"A": "a/b", "B": "$${NAME}", "C": "own"}
    (tmp_path / "llm.env").unlink()
    assert [gap.name for gap in drafted(text, "compose.yaml", tmp_path).gaps] == ["llm.env"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("d.yaml", "kind: Pod\n{{- if .Values.x }}\nargs: [vllm serve a/b]\n", "helm template"),
        ("k.yaml", "kind: Kustomization\nresources: [a.yaml]\n", "kubectl kustomize"),
        ("Dockerfile", 'FROM vllm/vllm-openai\nCMD ["a/b"]\n', "a Dockerfile"),
        ("c.yaml", "services:\n  db: {image: postgres}\n", "a compose file without"),
        ("c.yaml", "services:\n  a: {image: lmsysorg/sglang, command: --tp 2}\n", "another server"),
        ("c.yaml", "services:\n  a: {image: vllm/vllm-openai\n b: 1\n", "not valid YAML at line"),
        ("run.sh", "#!/bin/sh\n./other.sh\n", "does not start vLLM itself"),
        (
            "a.yaml",
            "a: &a [" + "1, " * 99 + "]\nb: &b [" + "*a, " * 99 + "]\nc: [" + "*b, " * 99 + "]",
            "too large",
        ),
        ("deep.sh", "vllm serve " + "$(a " * 2000 + ")" * 2000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_is_not_understood_is_told_what_it_seems(ask, tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    found = ask("import", tmp_path / name)
    assert (found.code, cause in found.progress) == (2, True), found.progress


@pytest.mark.parametrize(
    ("line", "unresolved"),
    [
        ("source .venv/bin/activate; . ~/.bashrc; . /etc/profile.d/modules.sh", []),
        ("source profiles/heron.env", ["heron.env"]),
        ("export $(cat .env | xargs)", ["export ?"]),
        ("export VLLM_DP_SIZE=4", ["VLLM_DP_SIZE"]),
        ("if [ -f x ]; then export NCCL_ALGO=Ring; fi", ["NCCL_ALGO"]),
        ("A=(", ["line 1"]),
    ],
)
def test_what_may_change_the_server_before_it_starts(tmp_path, line, unresolved):
    draft = drafted(f"{line}\nvllm serve a/b -O3".replace("(\n", "(1 ;)\n"), "run.sh", tmp_path)
    assert [*dict.fromkeys(gap.name for gap in draft.gaps)] == unresolved
    assert draft.keys["args"] == {"optimization-level": 3}
