"""A secret stays out of all that is written, wherever a scenario holds it."""

import json
import zipfile
from pathlib import Path
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, JsonValue

from harness.cli.main import main
from harness.core.recording.format import EventKind
from harness.core.recording.secrets import MASK, secrets_in, without_tokens
from harness.core.recording.writer import Recorder
from harness.nightly.setting import scenario_digest
from harness.run.environment import masker_for
from harness.scenario.cases import load_cases
from harness.scenario.document import ScenarioError
from harness.scenario.load import KEYS_BY_PATTERN, Load
from harness.scenario.schema import Scenario
from harness.scenario.spelling import _flattened
from tests.support import REPOSITORY

SECRET = "Zq7xW2mKp9Lr"
TEXTS = [
    "client --api-key @@ --fast",
    "client --hf_token='@@'; true",
    "--openai-api-key=@@",
    'cd /x; HF_TOKEN="@@" client',
    "export PGPASSWORD=@@&& client",
    "curl -H 'Authorization: Bearer @@' {url}",
    "authorization: Basic @@",
    "X-Api-Key: @@",
    "Cookie: session=@@",
    "curl -s -u me:@@ {url}",
    "Authorization=Bearer%20@@,team=a",
    "postgresql+psycopg://me:@@@db.example:5432/a",
    "redis://:@@@db.example",
    "amqp://me@corp:p@@@@db.example",
    "mysql://me:a/@@@db.example",
    "me:@@@tcp(db.example:3306)/a",
    "git+https://0000@@@git.example/a.git",
    "https://a.example/x?v=1&sig=@@&b=2",
    "Server=db;User Id=me;Password=a b,@@;Encrypt=true",
    "Driver={x};Uid=me;PWD={a;@@};",
    "AccountName=a;AccountKey=@@==;EndpointSuffix=b",
    "Endpoint=sb://a/;SharedAccessKeyName=b;SharedAccessKey=@@",
    "host=db user=me password=@@ dbname=a",
    '{"headers": {"accessToken": "@@"}}',
    r'client -d "{\"api_key\": \"@@\"}"',
    "OpenAI(api_key='@@')",
    "{'token_file': None, 'private_key': ['@@']}",
    "hf_0123456789@@",
]
WORDS = [
    ["client", "--api-key", "@@"],
    ["client", "--api-key", "first-key-1", "@@"],
    ["client", "--hf-token", "a b;@@"],
    ["env", "DB_PASS=a;b", "MY_SECRET=a,b=@@", "client"],
    ["curl", "--user", "me:@@"],
]
ENTRIES = [{"api_key": "@@"}, {"a": [{"Authorization": "Bearer @@"}]}, {"PGPASSWORD": "@@"}]


def text_fields(section=Scenario, path=()):
    """From the schema, so that a key which is added later is covered."""
    for name, field in section.model_fields.items():
        types = _flattened(field.annotation)
        inner = [one for one in types if isinstance(one, type) and issubclass(one, BaseModel)]
        step = (section, name, list in types)
        if inner:
            yield from text_fields(inner[0], (*path, step))
        elif {str, Any, JsonValue} & {*types}:
            yield pytest.param((*path, step), types, id=".".join(s[1] for s in (*path, step)))


def holding(path, value):
    """Without validation, since whatever a key accepts now, it may accept more later."""
    for depth, (section, name, is_list) in enumerate(reversed(path)):
        keys = {name: [value] if is_list and depth else value}
        if section is Load:
            keys["pattern"] = next(p for p, own in KEYS_BY_PATTERN.items() if name in own)
        value = section.model_construct(**keys)
    return value


def values_for(types):
    texts = st.sampled_from(TEXTS)
    commands = st.sampled_from(WORDS) | texts.map(lambda text: ["sh", "-c", text])
    if dict in types:
        inner = texts | commands | st.sampled_from(ENTRIES) if JsonValue in types else texts
        return inner.map(lambda value: {"extra": value}) | st.just(ENTRIES[2])
    return commands if list in types else texts


def filled(value, secret=SECRET):
    return json.loads(json.dumps(value).replace("@@@@", f"@{secret}@").replace("@@", secret))


def files_with(secret, folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return [str(file) for file in files if secret.encode() in file.read_bytes()]


@pytest.mark.parametrize(("path", "types"), [*text_fields()])
@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(data=st.data(), secret=st.text("abcXYZ0189", min_size=10, max_size=30).map("K7{}".format))
def test_no_field_lets_a_secret_into_a_recording(tmp_path_factory, path, types, data, secret):
    value = filled(data.draw(values_for(types)), secret)
    scenario, folder = holding(path, value), tmp_path_factory.mktemp("recording")
    keys = scenario.model_dump(mode="json")
    assert secret in str(keys)
    recorder = Recorder(folder, masker_for(scenario))
    recorder.write_manifest({"scenario": keys})
    recorder.event(EventKind.MACHINE_ERROR, message=f"cannot use {value}")
    recorder.output(0, 1, f"non-default args: {value!r} {json.dumps(value)}\n".encode())
    assert files_with(secret, folder) == []


@pytest.mark.parametrize("value", [*TEXTS, *WORDS, *ENTRIES], ids=str)
def test_each_form_is_recognised(value):
    assert any(SECRET in found for found in secrets_in({"extra": filled(value)}))
    if isinstance(value, str):
        assert SECRET not in without_tokens(f"INFO {filled(value)}\nnext line")


@pytest.mark.parametrize(
    "value",
    [
        ["bench", "--max-num-batched-tokens", "16384", "--tokenizer", "org/a-long-name"],
        ["bench", "--tokenizer-mode=mistral", "--eos-token", "END_OF_TURN", "--key", "latency"],
        ["bench", "--use-auth-token", "--model", "{model}", "--api-key-file", "keys.txt"],
        ["bench", "--api-key", "EMPTY", "prompts.jsonl", "--price-per-token", "0.00001"],
        ["docker", "run", "--user", "app:staff", "-u", "1000:1000"],
        'bench --api-key "$OPENAI_API_KEY" --token $(cat f) --hf-token --fast; PWD=/srv/a',
        "OpenAI(api_key=os.environ['KEY'], max_tokens=4096)",
        "http://{host}:{port}/a@b http://localhost:8000/u/@me ssh://git@github.com/a",
        "Bearer tokens are a secret: everybody knows. The next token: something",
        "-----Inter-token Latency-----",
        r"invalid token=\d+ or token=50257",
        {"pad_token": "[PAD]", "stop_token": "<|im_end|>", "bos_token_id": 128000},
        {"properties": {"password": {"type": "string"}}, "required": ["password", "username"]},
    ],
    ids=str,
)
def test_what_is_no_secret_stays(value):
    assert secrets_in({"extra": value}) == set()


@pytest.mark.parametrize("text", [f"env 'HF_TOKEN={MASK}' vllm", f"--api-key {MASK} --port 1"])
def test_a_mask_is_not_masked_again(text):
    assert without_tokens(text) == text


def test_real_logs_hold_nothing_that_is_taken_for_a_secret():
    logs = [file.read_text() for file in (REPOSITORY / "fixtures/recordings").glob("*0.36*.log")]
    assert logs
    assert [log for log in logs if without_tokens(log) != log] == []


def test_a_cases_name_has_no_secret(bench):
    commands = [["client", "--api-key", SECRET + end] for end in "ab"]
    matrix = {"load.command": commands, "env.DB": [f"redis://:{SECRET}@db"]}
    cases = load_cases(bench.scenario(load={}, matrix=matrix))
    assert [case.id for case in cases] == ["case[command_1-DB_1]", "case[command_2-DB_1]"]


@pytest.mark.parametrize(
    "keys",
    [
        {"model": f"https://me:{SECRET}@hub.example/a"},
        {"args": f"--max-num-seqs 4 --max-model-len 64000 --api-key {SECRET}{SECRET}"},
        {"args": {f"--api-key {SECRET}": True}},
        {"container": [f"HF_TOKEN={SECRET}"]},
        {"container": {"image": f"https://me:{SECRET}@registry.example/a"}},
        {"variants": {"a": {"mounts": [f"s3://me:{SECRET}@bucket:/a"]}}},
        {"outputs": {"reference": f"https://me:{SECRET}@wheels.example/a.whl"}},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_mistakes_message_has_no_secret(bench, keys):
    with pytest.raises(ScenarioError) as raised:
        load_cases(bench.scenario(**keys))
    assert SECRET[:6] not in str(raised.value)


@pytest.mark.parametrize("words", [["list"], ["list", "--json"], ["validate", "--json"]])
def test_a_listing_has_no_secret(bench, capsys, words):
    bench.scenario(description=f"Try it with --api-key {SECRET}")
    assert main(words) == 0
    assert f"--api-key {MASK}" in capsys.readouterr().out


def test_a_history_goes_on_from_recordings_that_held_the_secret():
    keys = {"model": "a/b", "load": {"command": ["client", "--hf-token", SECRET]}}
    scenario = Scenario.model_validate(keys)
    old = scenario.model_dump(mode="json")
    assert scenario_digest(masker_for(scenario).value(old)) == scenario_digest(old)


@pytest.mark.slow
def test_a_failed_night_and_its_bundle_have_no_secret(bench, capsys):
    client = ["sh", "-c", 'echo "$@"; exit 1', "sh", "--api-key", f"{SECRET}1"]
    client += ["--hf-token", f"{SECRET}2", "--token-file", "token.txt"]
    bench.scenario(
        load={"command": client},
        env={"STORE": f"Server=db;Password={SECRET}3;", "DB": f"redis://me:{SECRET}4@db"},
        description=f"It sends Authorization: Bearer {SECRET}5",
    )
    Path("scenarios/token.txt").write_text(f"{SECRET}6")
    target = ["--vllm", f"python:{bench.double}", "--device", "cpu"]
    assert main(["run", "case", "--night", "n1", *target]) == 1
    (recording,) = {file.parent.resolve() for file in Path("results").rglob("load0.log")}
    assert MASK in (recording / "load0.log").read_text()
    assert main(["report", "--night", "n1", "--out", "results/page"]) == 1
    assert main(["bundle", str(recording), "--out", "results/bug.zip"]) == 0
    with zipfile.ZipFile("results/bug.zip") as packed:
        packed.extractall("results/unpacked")
    assert main(["run", str(recording), *target]) == 2
    printed = "".join(capsys.readouterr())
    assert "no secret is recorded" in printed
    assert (files_with(SECRET, "results"), SECRET in printed) == ([], False)
