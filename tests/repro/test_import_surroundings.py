"""What changes a server from outside its command: other files, folders, wrappers and workers."""

import json

import pytest

from tests.repro.test_import_deployments import drafted

SERVICE = "services:\n  llm:\n    image: vllm/vllm-openai\n"
COMPOSE = SERVICE + "    command: a/b\n    environment: [A=1, B=2]\n    volumes: ['/a:/a:ro']\n"
UNIT = "[Service]\nEnvironment=A=1\nExecStart=vllm serve a/b\n"
DROP_IN = "[Service]\nEnvironment=\nEnvironment=B=2 C=3\nUnsetEnvironment=C\nExecStart=\n"
DROP_IN += "ExecStart=vllm serve c/d\n"
CONFIG = "model: a/b\nmax-num-seqs: 4\n"


@pytest.fixture
def read(tmp_path):
    """Writes files, and imports the first."""

    def read(files):
        files = {"run.sh": files} if isinstance(files, str) else files
        for name, text in files.items():
            (tmp_path / "app" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "app" / name).write_text(text)
        name, text = next(iter(files.items()))
        return drafted(text, name, tmp_path / "app")

    return read


def gaps(draft):
    return [gap.name for gap in draft.gaps]


@pytest.mark.parametrize(
    ("override", "env", "mounts"),
    [
        ("environment: [C=3]", {"A": "1", "B": "2", "C": "3"}, ["/a:/a"]),
        ("environment: !override [C=3]", {"C": "3"}, ["/a:/a"]),
        ("environment: {A: !reset null}", {"B": "2"}, ["/a:/a"]),
        ("volumes: !reset []", {"A": "1", "B": "2"}, None),
    ],
)
@pytest.mark.parametrize("name", ["compose.override.yml", "other.yaml"])
def test_compose_merges_its_files(read, name, override, env, mounts):
    chosen = "COMPOSE_FILE=compose.yaml:./other.yaml" if name == "other.yaml" else ""
    layer = f"services:\n  llm:\n    {override}\n"
    draft = read({"compose.yaml": COMPOSE, name: layer, ".env": chosen})
    assert (draft.keys["env"], draft.keys.get("mounts"), draft.gaps) == (env, mounts, [])


def test_a_broken_override_file_is_not_passed_over(ask, tmp_path):
    (tmp_path / "compose.yaml").write_text(COMPOSE)
    (tmp_path / "compose.override.yaml").write_text("services:\n  llm: {command: [\n")
    found = ask("import", tmp_path / "compose.yaml")
    assert (found.code, "compose.override.yaml" in found.progress) == (2, True)


def test_an_included_file_counts_if_it_may_start_vllm(read):
    text = "include: [db.yaml, {path: decode.yaml}, gone.yaml]\n" + COMPOSE
    draft = read({"c.yaml": text, "db.yaml": "services: {db: {image: x}}", "decode.yaml": COMPOSE})
    assert gaps(draft) == ["decode.yaml", "gone.yaml"]


def test_a_base_service_has_the_paths_of_its_own_folder(read, tmp_path):
    draft = read(
        {
            "c.yaml": "services: {own: {extends: {file: base/c.yaml, service: llm}}}",
            "base/c.yaml": SERVICE + "    command: /m\n    volumes: [./m:/m]\n    env_file: e\n",
            "base/e": "A=right",
            "e": "A=wrong",
        }
    )
    assert draft.keys["mounts"] == [f"{tmp_path}/app/base/m:/m"]
    assert draft.keys["env"] == {"A": "right"}


@pytest.mark.parametrize(
    "files", [{"v.service": UNIT + DROP_IN}, {"v.service": UNIT, "v.service.d/a.conf": DROP_IN}]
)
def test_a_drop_in_changes_its_unit(read, files):
    keys = read(files).keys
    assert (keys["model"], keys["env"]) == ({"name": "c/d"}, {"B": "2"})


def test_a_quadlet_drops_no_key_without_a_word(read):
    text = (
        "[Container]\nImage=vllm/vllm-openai\nExec=a/b\nMount=type=bind,src=/f.py,dst=/f.py\n"
        "Secret=hf,type=env,target=HF_TOKEN\nTmpfs=/t\n[Service]\nEnvironment=OUTSIDE=1\n"
    )
    draft = read({"v.container": text})
    assert draft.keys["env"] == {"HF_TOKEN": "${HF_TOKEN}"}
    assert draft.keys["mounts"] == ["/f.py:/f.py"]
    assert "Tmpfs: a scenario has no such setting" in draft.left_out


def test_a_pod_gets_the_config_map_of_its_namespace(read):
    def made(kind, namespace, **rest):
        return {"kind": kind, "metadata": {"name": "c", "namespace": namespace}, **rest}

    container = {"image": "vllm", "args": ["a/b"], "envFrom": [{"configMapRef": {"name": "c"}}]}
    pod = made("Pod", "prod", spec={"containers": [container]})
    prod, test = (made("ConfigMap", one, data={"A": one}) for one in ("prod", "test"))
    assert read({"a.json": json.dumps({"kind": "List", "items": [pod, prod, test]})}).keys[
        "env"
    ] == {"A": "prod"}
    alone = read({"a.json": json.dumps({"kind": "List", "items": [pod, test]})})
    assert gaps(alone) == ["ConfigMap c"]


@pytest.mark.parametrize("command", [[], ["ray", "start", "--address=head"]])
def test_what_only_a_ray_worker_has_is_listed(read, command):
    head = {"image": "vllm:2", "command": ["vllm", "serve", "a/b", "-tp", "2"]}
    worker = {"image": "vllm:1", "command": command, "env": [{"name": "NCCL_ALGO", "value": "x"}]}
    groups = {"headGroupSpec": {"containers": [head]}}
    groups["workerGroupSpecs"] = [{"replicas": 1, "containers": [worker]}]
    draft = read({"r.json": json.dumps({"kind": "RayCluster", "spec": groups})})
    names = [note.partition(" of a further node")[0] for note in draft.left_out]
    assert {"NCCL_ALGO", "the image"} <= {*names}


@pytest.mark.parametrize(
    "line",
    [
        "envsubst < t.yaml > c.yaml",
        "sed -i 's/4/8/' c.yaml",
        "yq -i '.seed = 1' c.yaml",
        "cp large.yaml c.yaml",
        "python make.py | tee c.yaml",
        "echo 'seed: 1' >> c.yaml",
    ],
)
def test_a_file_that_the_script_changes_is_not_known(read, line):
    draft = read({"run.sh": f"{line}\nvllm serve --config c.yaml", "c.yaml": CONFIG})
    assert gaps(draft) == ["--config"]
    assert "the script changes it" in draft.gaps[0].cause


def test_a_file_in_place_of_another_is_named(read):
    script = "cp /conf/c.yaml /tmp/c.yaml; sed -n p c.yaml; vllm serve --config /tmp/c.yaml"
    draft = read({"run.sh": script, "c.yaml": CONFIG})
    assert (draft.keys["args"], draft.gaps) == ({"max-num-seqs": 4}, [])
    assert "the c.yaml beside the text is /tmp/c.yaml" in draft.assumed
    text = COMPOSE + "    env_file: ../e\n"
    assert gaps(read({"c.yaml": text, "e": "C=near", "../e": "C=far"})) == ["../e"]


def test_paths_start_in_the_working_directory(read, tmp_path):
    script = "(cd other); cd prod || exit; . env.sh; vllm serve models/m -tp $N"
    files = {"env.sh": "N=1", "prod/env.sh": "N=4", "prod/models/m/config.json": ""}
    keys = read({"run.sh": script} | files).keys
    assert keys["parallel"] == {"tp": 4}
    assert keys["model"] == {"name": f"{tmp_path}/app/prod/models/m"}
    start = "cd prod; docker run -v $PWD/models:/m -w /m vllm/vllm-openai"
    keys = read(f"{start} m").keys
    assert (keys["model"], keys["mounts"]) == ({"name": "/m/m"}, [f"{tmp_path}/app/prod/models:/m"])
    assert "a/b is a hub id, and no folder in /m" in read(f"{start} a/b").assumed


@pytest.mark.parametrize(
    ("start", "env"),
    [
        ("env -u A C=3", "BC"),
        ("env -i C=3", "C"),
        ("sudo -u llm C=3", "C"),
        ("sudo -E", "AB"),
        ("sudo --preserve-env=B", "B"),
        ("ssh host", ""),
        ("export -n A;", "B"),
        ("systemd-run --setenv=C=3 -p MemoryMax=1G", "ABC"),
        ("uv run --with vllm==0.9.0 --env-file e", "ABC"),
        ('eval "$(conda shell.bash hook)";', "AB"),
    ],
)
def test_wrappers_decide_the_variables(read, start, env):
    draft = read({"run.sh": f"export A=1 B=2\n{start} vllm serve a/b", "e": "C=3"})
    assert ("".join(sorted(draft.keys["env"])), draft.gaps) == (env, [])


@pytest.mark.parametrize(
    ("name", "text", "gap"),
    [
        ("run.sh", 'eval "$(python tune.py)"\nvllm serve a/b', "eval"),
        ("run.sh", "vllm serve a/b \\\n\n  -tp 2", "--tensor-parallel-size"),
        ("run.sh", "vllm serve a/b --middleware a.b --middleware c.d", "--middleware"),
        ("Makefile", "export VLLM_A := 1\nserve:\n\tvllm serve a/b", "VLLM_A"),
        ("a.py", "os.environ['A'] = str(n)\nLLM('a/b')", "A"),
        ("a.py", "os.environ.update(more)\nLLM('a/b')", "os.environ"),
    ],
)
def test_what_cannot_be_followed_is_not_resolved(read, name, text, gap):
    assert gaps(read({name: text})) == [gap]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run.sh", "tmux new -d -s llm 'A=1 vllm serve a/b --enforce-eager'"),
        ("bug.md", "```\n$ A=1 vllm serve \\\n> a/b \\\n> --enforce-eager\n```"),
        ("bug.md", "```\nA=1 vllm serve a/b \\\n\n --enforce-eager\n```"),
        ("a.py", "os.environ.setdefault('A', '1')\nLLM('a/b', enforce_eager=True)"),
    ],
)
def test_other_ways_to_write_a_start(read, name, text):
    draft = read({name: text})
    assert (draft.keys["env"], draft.keys["mode"], draft.gaps) == ({"A": "1"}, "eager", [])


def test_a_name_is_no_number(read):
    keys = read("vllm serve a/b --revision 1.10 --served-model-name 3.10").keys
    assert (keys["model"]["revision"], keys["args"]) == ("1.10", {"served-model-name": "3.10"})
    text = "kind: InferenceService\nspec: {predictor: {model: {name: vllm, storageUri: 'hf://a/b:r1'}}}"
    assert read({"k.yaml": text}).keys["model"] == {"name": "a/b", "revision": "r1"}


def test_changes_to_vllm_are_listed(read):
    script = "git apply a.patch\ndocker run -d --name v vllm:1 sleep inf\ndocker cp a.py v:/a.py\n"
    notes = read(script + "docker exec v vllm serve a/b").left_out
    assert {"git apply a.patch", "docker cp a.py v:/a.py"} <= {n.split(": ")[0] for n in notes}


def test_a_script_past_the_limit_is_not_read_as_a_report(ask, tmp_path):
    (tmp_path / "run.sh").write_text("vllm serve a/b\n" + "#" * (4 << 20))
    found = ask("import", tmp_path / "run.sh")
    assert (found.code, "limit of 4 MiB" in found.progress) == (2, True)
