"""Secrets by name, served names, mounts, and what is refused before a device is taken."""

import asyncio
import json
import shlex
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import quote

import pytest

from fixtures.adapters import write_adapter
from harness.backends.docker.containers import host_config
from harness.cli.main import main
from harness.core.compat.flags import companions_in, with_sources
from harness.core.errors import MachineError, UsageError
from harness.core.plan import Allocation
from harness.core.recording.secrets import Masker
from harness.core.target import Target
from harness.core.text import shorten
from harness.nightly.setting import scenario_digest
from harness.repro.replay.source import risks_of_case
from harness.run.dry_run import DryRun
from harness.run.environment import masker_for
from harness.run.load.client import Client
from harness.run.planner import make_plan
from harness.run.session import Session
from harness.scenario.cases import Case, load_cases
from harness.scenario.schema import Scenario
from harness.targets.models import ReadyModel
from tests.support import events

KEY = "-sk \"un1que\\'VALUE"
NO_LAYERS = {"hidden_size": 8, "num_hidden_layers": 0}
IN_IMAGE = {"spec": "image:ours:2", "image_id": "sha256:1"}


def plan(spec="python:p", image_id=None, **keys):
    case = Case("c", Path("/project/c.yaml"), Scenario(model="a/b", **keys))
    target = Target(spec, "0.26.0", "python", "vllm", {}, image_id=image_id)
    allocation = Allocation("cpu", [], [0], [1, 2, 3], "unique")
    return make_plan(case, target, ReadyModel("a/b", "/m", False), allocation, {})


@pytest.mark.slow
def test_a_keyed_server_is_asked_by_its_name_and_no_file_holds_the_key(bench, monkeypatch, capsys):
    monkeypatch.setenv("DOOR", KEY)
    write_adapter(bench.folder / "shelf/sql", NO_LAYERS, 0)
    args = {"api-key": "${DOOR}", "served-model-name": "chat", "lora-modules": "sql=/loras/sql"}
    bench.scenario("print-env print-model", args=args, mounts=["../shelf:/loras"], parallel={})
    assert main(bench.command("run", "case", "--json")[1:]) == 0
    assert [main([command, "case", "--json"]) for command in ("validate", "list")] == [0, 0]
    assert main(["report"]) == 0
    (log,) = bench.folder.glob("results/*/case/combined.log")
    assert "'api_key': \"${DOOR}\"" in log.read_text().replace("'${DOOR}'", '"${DOOR}"')
    asked = {line.split()[-1] for line in log.read_text().splitlines() if "asked for" in line}
    assert asked == {"chat"}
    printed = "".join(capsys.readouterr())
    assert '"api-key": "${DOOR}"' in printed
    kept = [file.read_bytes() for file in bench.folder.glob("results/**/*") if file.is_file()]
    assert b"un1que" not in b"".join([printed.encode(), *kept])


@pytest.mark.parametrize("secret", [KEY, "pass/wörd+1234", "first-line-1\nsecond-line-2\n"])
@pytest.mark.parametrize(
    "spell",
    [str, repr, json.dumps, shlex.quote, lambda s: repr([json.dumps(s)]), lambda s: quote(s, "")],
)
def test_a_secret_is_masked_however_it_is_spelt(secret, spell):
    assert Masker([], {"A": secret}).text(spell(secret)).strip("[]'\"\\") == "${A}"


def test_no_start_of_a_secret_is_left_by_a_cut():
    masker = Masker([], {"A": "correct horse battery"})
    assert masker.text(shorten("refused correct horse battery", 20)) == "refused ${A}"
    assert masker.text("vllm --api-key correct horse") == "vllm --api-key ${A}"
    assert masker.text("correct horses") == "correct horses"


def test_history_does_not_depend_on_a_secrets_value(monkeypatch):
    def digest(name, value):
        monkeypatch.setenv(name, value)
        env = {"PROXY": f"http://me:${{{name}}}@proxy"}
        scenario = Scenario(model="a/b", args={"api-key": f"${{{name}}}"}, env=env)
        keys = masker_for(scenario).value(scenario.model_dump(mode="json"))
        assert keys["env"] == env
        return scenario_digest(keys)

    assert len({digest("MY_API_KEY", value) for value in (KEY, "MY_API_KEY", "")}) == 1


def test_a_new_image_continues_the_history_and_a_new_user_does_not():
    containers = ({}, {"image": "ours:1"}, {"image": "ours:2"}, {"user": 7})
    dumps = (Scenario(model="a/b", container=c).model_dump(mode="json") for c in containers)
    *same, other = map(scenario_digest, dumps)
    assert len({*same}) == 1
    assert other not in same


def test_a_refused_key_is_not_waited_out(serve):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(401)

    async def ask():
        async with Client(int(serve(Refusing).rpartition(":")[2]), "m", "wrong") as client:
            await client.served_models()

    with pytest.raises(MachineError, match="refuses the API key"):
        asyncio.run(ask())


def test_a_scenario_without_the_new_keys_is_recorded_as_before():
    assert "mix" not in Scenario(model="a/b").model_dump(mode="json")["load"]


def test_values_are_filled_in_once_and_at_any_depth(monkeypatch):
    monkeypatch.setenv("A", "has-${B}-inside")
    made = plan(args={"x": {"y": ["${A}"]}}, env={"VLLM_API_KEY": "${A}", "E": "$${A} $5"})
    assert '{"y": ["has-${B}-inside"]}' in made.nodes[0].command
    assert (made.api_key, made.nodes[0].env["E"]) == ("has-${B}-inside", "${A} $5")


def test_the_launchs_own_name_follows_the_scenarios():
    made = plan(args={"served_model_name": ["a", "b"], "lora-modules": ["sql=org/sql"]})
    assert "--served-model-name a b unique " in " ".join(made.nodes[0].command)
    assert (made.served_name, made.model_names) == ("unique", ["a", "b", "sql"])


def test_a_mount_is_a_mount_in_a_container_and_a_rewritten_path_elsewhere():
    keys = {
        "mounts": ["shelf:/a:ro", "/srv/b:/a/b/"],
        "args": {"x": ["/a/t.jinja", "n=/a/b/c", "/ab", "/x/a", '{"p":"/a"}']},
    }
    (local,), (boxed,) = plan(**keys).nodes, plan(**keys, **IN_IMAGE).nodes
    moved = '/project/shelf/t.jinja n=/srv/b/c /ab /x/a {"p":"/project/shelf"}'
    assert moved in " ".join(local.command)
    assert " ".join(keys["args"]["x"]) in " ".join(boxed.command)
    mounts = {m["Target"]: (m["Source"], m["ReadOnly"]) for m in host_config(boxed.needs)["mounts"]}
    assert (mounts["/a"], mounts["/a/b"]) == (("/project/shelf", True), ("/srv/b", True))


@pytest.mark.parametrize(
    ("target", "start", "notes"),
    [
        (IN_IMAGE | {"spec": "image:ours:1"}, "start --model /m --served", []),
        (IN_IMAGE, "start --model /m --served", ["image: image:ours:2, not ours:1"]),
        (
            IN_IMAGE | {"spec": "0.26.0"},
            "vllm serve /m",
            ["image: 0.26.0, not ours:1", "container: another image, so without its entrypoint"],
        ),
        (
            {},
            "vllm serve /m",
            ["image: python:p, not ours:1", "container: none, so without its entrypoint, user"],
        ),
    ],
)
def test_what_a_target_cannot_have_of_the_container_is_said(target, start, notes):
    container = {"image": "ours:1", "entrypoint": ["start", "--model", "{model}"], "user": 7}
    made = plan(container=container, **target)
    assert " ".join(made.nodes[0].command).startswith(start)
    assert made.stand_ins == notes
    assert made.nodes[0].needs.user == ("7" if target else None)


def test_companions_are_found_in_every_spelling():
    flags = {
        "lora-modules": ["a=o/a", '{"name": "b", "path": "o/b"}', {"name": "c", "path": "o/c"}],
        "speculative-config": '{"model": "o/draft", "revision": "v2"}',
        "tokenizer": "o/words",
    }
    moved = with_sources(flags, lambda one: f"/x,y/{one.source}@{one.revision}")
    assert [one.source for one in companions_in(moved)] == [
        f"/x,y/o/{name}" for name in ("words@None", "draft@v2", "a@None", "b@None", "c@None")
    ]
    assert companions_in({"speculative-config": {"model": "ngram"}}) == []


@pytest.mark.parametrize(
    ("keys", "value", "cause"),
    [
        ({"env": {"A": "${DOOR}"}}, "", "needs DOOR set"),
        ({"env": {"A": "${DOOR}"}}, "2", "fewer than 8 characters"),
        ({"args": {"api-key": "${DOOR}"}}, "long-enough\n", "header cannot carry"),
        ({"mounts": ["/no/shelf:/a"]}, "", "mounts /no/shelf, which is not here"),
        ({"mounts": [".:/a"], "model": "/a/llama"}, "", "the model /a/llama is not here"),
        ({"args": {"lora-modules": "sql=./gone"}}, "", "the adapter sql is not here"),
        ({"mounts": [".:/a"], "args": {"lora-modules": "sql=/a"}}, "", "is no LoRA adapter"),
        ({"args": {"speculative-config.model": "/no/draft"}}, "", "draft model /no/draft is not"),
    ],
)
def test_what_is_missing_is_an_error_before_any_device(bench, monkeypatch, keys, value, cause):
    monkeypatch.setenv("DOOR", value)
    attempt = bench.run(**keys)
    assert attempt.verdict.outcome == "error"
    assert cause in attempt.verdict.root_cause.message
    assert events(attempt.folder, "placed") == []


def test_privileges_are_read_as_docker_writes_them_and_named_where_they_are_left_out(bench):
    container = {
        "devices": ["/dev/infiniband/:/dev/infiniband:rwm", "/dev/a:/dev/b"],
        "capabilities": ["cap_ipc_lock", "IPC_LOCK"],
        "ulimits": {"memlock": {"soft": -1, "hard": -1}, "stack": "unlimited", "core": "0:0"},
    }
    (case,) = load_cases(bench.scenario(container=container))
    assert case.scenario.container.model_dump(exclude_defaults=True) == {
        "devices": ["/dev/infiniband", "/dev/a:/dev/b"],
        "capabilities": ["IPC_LOCK"],
        "ulimits": {"memlock": -1, "stack": -1, "core": 0},
    }
    assert 'sets container.capabilities to ["IPC_LOCK"]' in risks_of_case(case)
    (launch,) = DryRun(bench.settings()).describe(case)["launches"]
    assert "container: none, so without its devices, capabilities, ulimits" in launch["stand_ins"]


def test_a_named_vllm_wins_over_the_image_which_needs_docker(bench):
    (case,) = load_cases(bench.scenario(container={"image": "ours:1"}))
    Session(bench.settings(runtime="local")).prepare(case)
    with pytest.raises(UsageError, match="its image cannot use the local runtime"):
        Session(bench.settings(runtime="local", vllm=None)).prepare(case)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("args: {api-key: ${KEY}}", "needs quotes"),
        ("args: {api-key: $KEY}", "write ${KEY}"),
        ("env: {A: '${KEY:-x}'}", "write ${KEY}"),
        ("env: {A: '${{ secrets.KEY }}'}", "write ${KEY}"),
        ("args: {api-key: ''}", "takes a text"),
        ("args: {lora-modules: [sql]}", "NAME=PATH"),
        ("args: {lora-modules: ['a=${X}']}", "write the adapter out"),
        ("image: ours", "it belongs under 'container'"),
        ("container: {command: [a]}", "did you mean 'entrypoint'?"),
        ("container: {volumes: [a]}", "write 'mounts' beside 'container'"),
        ("container: {image: 'r/${TAG}'}", "only in `args` and `env`"),
        ("container: {image: 'https://r/x'}", "is not an image"),
        ("container: {entrypoint: sh start}", "list of words"),
        ("container: {entrypoint: [a]}\nentrypoint: offline", "replaces `vllm serve`"),
        ("container: {ipc: host}\nshm_size: 1GiB", "remove shm_size"),
        ("container: {devices: [infiniband]}", "is no device below /dev"),
        ("container: {devices: [/dev/../etc]}", "is no device below /dev"),
        ("container: {devices: [/dev/nvidia0]}", "gets the GPUs that are free"),
        ("container: {capabilities: [IPC_LOK]}", "did you mean 'ipc_lock'?"),
        ("container: {cap_add: [IPC_LOCK]}", "did you mean 'capabilities'?"),
        ("container: {ulimits: {memlok: 1}}", "did you mean 'memlock'?"),
        ("container: {ulimits: {memlock: 1GB}}", "is no limit"),
        ("container: {ulimits: {nofile: {soft: 1, hard: 2}}}", "write the soft one"),
        ("mounts: [/a:/b:rw]", "read-only"),
        ("mounts: [/a:b]", "is no mount"),
        ("mounts: [/a:/tmp/]", "its own /tmp"),
        ("mounts: [/a:/c, /b:/c]", "two are at /c"),
        ("mounts: [gone:/c]", "there is no"),
        ("load: {mix: [{adapter: sql}]}", "has no adapter 'sql'"),
        ("load: {mix: [{adapter: a}]}\nargs: {lora-modules: a=o/a}", "enable-lora"),
        ("load: {mix: [{image: c.yaml}]}", "is not a PNG"),
        ("load: {mix: [{wieght: 2}]}", "did you mean 'weight'?"),
        ("load: {mix: [{}, {}], requests: 1}", "each needs a request"),
        ("load: {mix: [{}]}\nentrypoint: offline", "needs a server"),
        ("load: {mix: [{json_schema: {type: objekt}}]}", "no JSON schema, at type"),
        ("load: {mix: [{json_schema: {name: a, schema: {}}}]}", "give the schema inside it"),
        ("load: {mix: [{json_schema: {$ref: other.json}}]}", "is not in this schema"),
        ("load: {mix: [{tools: [{name: a}], tool_choice: b}]}", "there is no tool 'b'"),
        ("load: {mix: [{tools: [{name: a, paramters: {}}]}]}", "did you mean 'parameters'?"),
        ("load: {mix: [{tools: [{name: a}], json_schema: {}}]}", "make two kinds"),
    ],
)
def test_a_mistake_names_its_line_and_its_fix(tmp_path, text, cause):
    (tmp_path / "c.yaml").write_text(f"model: a/b\n{text}\n")
    with pytest.raises(UsageError, match=r"c\.yaml:[23]: ") as refusal:
        load_cases(tmp_path / "c.yaml")
    assert cause in str(refusal.value)
