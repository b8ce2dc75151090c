"""Files as people write them give the clean file's cases, or a message that names the cause."""

import json
from dataclasses import asdict

import pytest

from harness.analysis.logs.rules import load_rules
from harness.core.compat.flags import render_flags
from harness.core.errors import UsageError
from harness.core.target_spec import parse_spec
from harness.scenario.cases import load_cases
from harness.scenario.requests import read_replay
from harness.scenario.writing import as_yaml, keys_of

CLEAN = """\
model: org/model
parallel:
  dp: 2
  ep: true
mode: [eager, graph]
args:
  max-num-seqs: 1000
  enable-prefix-caching: false
  distributed-executor-backend: mp
  hf-overrides: {tie_word_embeddings: false}
env: {VLLM_USE_V1: 1, NCCL_DEBUG: WARN}
load:
  - pattern: shared_prefix
    prompt_tokens: 100
    stream: false
outputs: {reference: "0.10.0"}
shutdown: {signal: SIGINT}
timeouts: {stall: 90s}
requires: {versions: ">=0.10.2,<0.20"}
known_failure: {versions: "==0.10", kind: native-crash, message: x, reason: y}
matrix:
  args.trust-remote-code: [true, false]
  exclude: [{mode: graph, args.trust-remote-code: false}]
variants:
  env: {parallel: {tp: 2}, args: {max-num-seqs: 1}}
"""


@pytest.fixture
def write(tmp_path):
    def write(content, name="s.yaml"):
        file = tmp_path / "my files" / name
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    return write


@pytest.fixture
def resolve(write):
    def resolve(content):
        return {case.id: case.scenario.model_dump_json() for case in load_cases(write(content))}

    return resolve


@pytest.fixture
def scenario(write):
    return lambda text: load_cases(write(f"model: org/model\n{text}"))[0].scenario


SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "tabs after colons": lambda text: text.replace(": ", ":\t").replace("\n", "\t\n"),
}
each_way_to_save = pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)


@each_way_to_save
def test_a_scenario_may_be_saved_in_any_way(resolve, save):
    assert resolve(save(CLEAN)) == resolve(CLEAN)


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("\n  ", "\n\t"),
        ("\n  ep", "\n\tep"),
        ("model:", "%YAML 1.1\n---\nmodel:"),
        ("parallel:\n  dp: 2", "x-two: &two {dp: 2, ep: false}\nparallel:\n  <<: *two"),
        ("parallel:\n  dp", "Parallel:\n  DP"),
        ("known_failure", "known-failure"),
        ("prompt_tokens", "promptTokens"),
        ("[eager, graph]", "[Eager, GRAPH]"),
        ("shared_prefix", "Shared-Prefix"),
        ("native-crash", "NATIVE_CRASH"),
        ("SIGINT", "int"),
        ("backend: mp", "backend: MP"),
        ("NCCL_DEBUG", "nccl_debug"),
        *(("true", word) for word in ("yes", "On", "TRUE", '"true"')),
        *(("false", word) for word in ("no", "OFF", "False")),
        *(("V1: 1", f"V1: {word}") for word in ("true", "yes", "on", '"1"')),
        *(("max-num-seqs: 1000", f"{flag}: 1000") for flag in ("--max-num-seqs", "Max_Num_Seqs")),
        ("{max-num-seqs: 1}", "{--max_num_seqs: 1}"),
        ("  args.trust-remote-code", "  Args.--trust_remote_code"),
        *(("1000", number) for number in ("1e3", "1_000", "+1000", '"1000"')),
        *(("tokens: 100", f"tokens: {number}") for number in ("1e2", "100.0", '"100"')),
        *(
            ("90s", duration)
            for duration in ("90", "1.5m", "1m30s", "1 min 30 s", "90 S", "90000ms", '"90"')
        ),
        *(('"0.10.0"', version) for version in ("0.10", "v0.10.0", "vllm==0.10.0")),
        *(('"==0.10"', version) for version in ("0.10", "v0.10", "!!str 0.10")),
        (">=0.10.2,<0.20", ">= v0.10.2, < 0.20"),
        ("timeouts:", "container:\n  # user: 1000\ntimeouts:"),
    ],
)
def test_another_spelling_gives_the_same_cases(resolve, usual, other):
    assert usual in CLEAN
    assert resolve(CLEAN.replace(usual, other)) == resolve(CLEAN)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("tokenizer-revision: 1.10", "--tokenizer-revision 1.10"),
        ("code-revision: 1234e5", "--code-revision 1234e5"),
        ("api-key: 0x1F", "--api-key 0x1F"),
        ("served-model-name: [007, 3.10, no]", "--served-model-name 007 3.10 no"),
        ("served-model-name: on", "--served-model-name on"),
        ("hf-token: true", "--hf-token"),
        ("a: 010", "--a 010"),
        ("a: 2026-01-02", "--a 2026-01-02"),
        ("a: 1:30", "--a 1:30"),
        ("a: 1e-3", "--a 0.001"),
        ('a: "off"', "--a off"),
        ('a: "1.10"', "--a 1.10"),
        ("a: none", "--a none"),
        ("a: null", ""),
        ("a: {b: 1e6, revision: 0123}", '--a {"b": 1000000.0, "revision": "0123"}'),
        (
            'a: {b: no, c: "no", d: [no], e: null}',
            '--a {"b": false, "c": "no", "d": ["no"], "e": null}',
        ),
        ('a: "\\ud83d\\ude00"', "--a \N{GRINNING FACE}"),
    ],
)
def test_what_vllm_gets_for_a_flag(scenario, entry, words):
    assert " ".join(render_flags(scenario(f"args:\n  {entry}").flags)) == words


def test_a_word_that_looks_like_a_number_stays_as_typed(scenario):
    words = ["0.10", "007", "1e3", "on", "2026-01-02"]
    variables = ", ".join(f"V{n}: {word}" for n, word in enumerate(words))
    read = scenario(f"env: {{{variables}}}\nload: {{command: [true, {', '.join(words)}]}}")
    assert ([*read.env.values()], read.load[0].command) == (words, ["true", *words])


def test_a_matrix_keeps_its_values_apart(write):
    cases = load_cases(
        write("model: m\nmatrix: {model: [{name: m, revision: 0.10}], env.A: [1.1, 1.10]}")
    )
    assert [(c.scenario.model.revision, c.scenario.env["A"]) for c in cases] == [
        ("0.10", "1.1"),
        ("0.10", "1.10"),
    ]


def test_under_load_is_also_a_switch(scenario):
    words = ("yes", "True", "ON", "FAIL", "no", "false", "Off", "Note")
    read = [scenario(f"outputs: {{under_load: {word}}}").outputs.under_load for word in words]
    assert read == ["fail", "fail", "fail", "fail", "off", "off", "off", "note"]


def test_yes_and_no_stay_answers_in_a_schema(scenario):
    read = scenario("load: {mix: [{json_schema: {enum: [yes, no, 1], const: no}}]}")
    assert read.load[0].mix[0].json_schema == {"enum": ["yes", "no", 1], "const": "no"}


def test_null_drops_a_key_at_any_level(write):
    write(
        "model: m\nargs: {a_b: 1}\nenv: {C: 1}\nmatrix: {seed: [1]}\nvariants: {v: {}}", "_b.yaml"
    )
    text = "extends: _b\nargs: {--a-b: null}\nenv: {C: ~}\nvariants: {v: null}\n"
    cases = load_cases(write(text + "matrix: {seed: null, args.z: [null, x]}"))
    assert {case.id: (case.scenario.args, case.scenario.env) for case in cases} == {
        "s[no_z]": ({}, {}),
        "s[z_x]": ({"z": "x"}, {}),
    }


def test_a_written_scenario_keeps_its_texts(scenario, write):
    texts = ["off", "no", "0.10", "1e3", "1_0", "0x1", "null", "", "\u201ca\u201d"]
    env = {f"VLLM_{n}": text for n, text in enumerate(texts)}
    first = scenario(f"env: {json.dumps(env)}\nargs: {json.dumps({'a': env, 'b': 'on'})}")
    assert (first.env, first.args) == (env, {"a": env, "b": "on"})
    assert load_cases(write(as_yaml(keys_of(first))))[0].scenario == first


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("parallel: {dp: 2, DP: 4}", "'dp' is repeated"),
        ("args: {-tp: 1, tensor_parallel_size: 1}", "'tensor-parallel-size' is repeated"),
        ("args: {enable-a: true, no-enable-a: true}", "repeats args.enable-a"),
        ("matrix: {args.a-b: [1], args.a_b: [2]}", "'args.a-b' is repeated"),
        ("matrix: {parallel: [{tp: 2}], parallel.tp: [1]}", "two axes of the matrix set"),
        ("matrix: {env.A: [a/b, a b]}", "keeps only letters"),
        ("matrix: {seed: }", "matrix.seed has no value"),
        ("parallel: {dp: }", "parallel.dp has no value"),
        ("outputs: {reference: }", "outputs.reference has no value"),
        ("args: {max-model-len:512}", "needs a space after its colon"),
        ("parallel: {dp:2}", "needs a space after its colon"),
        ("args:\n\xa0\xa0seed: 2", "use plain spaces"),
        ("timeouts: {startup: 1h30}", "not a positive duration"),
        ("stand_in: https://huggingface.co/a/b", "is a URL"),
        ("stand_in: C:\\models\\b", "is a Windows path"),
        ("stand_in: .\\b", "is a Windows path"),
        ("stand_in: \u201ca/b\u201d", "curly quotes"),
        ("nodes:", "nodes has no value"),
        ("env: {A: b,c}", "env.c has no value"),
        ("args:\nextends: tp2", "write `null` to drop"),
        ("variants: {a: {known_failure: }}", "write `null` to drop"),
        ("seed: 010", "without leading zeros"),
        ("load: {requests: 1.000}", "or separators"),
        ("load: {prompt_tokens: [1,024]}", "is no length"),
        ("env: {NCCL_DEBUG: \u201cWARN\u201d}", "type it again"),
        ("args: {dtype: half\xa0}", "type it again"),
        ('env: {A: "\\ud800"}', "half of a character"),
        ("env: {A: !!binary YQ==}", "is not supported"),
        ('description: "a\tb"\nload:\n\trequests: 1', "use spaces, not tabs"),
        ("defaults: &a {dp: 2}", "must start with x-"),
        ('load: {command: [a, "--key=${KEY}"]}', r"command: \${KEY} is filled in only"),
        ('script: [s.yaml, "${KEY}"]', r"script: \${KEY} is filled in only"),
        ("stand_in: ~nobody-has-this-name/m", "there is no folder"),
        (f"stand_in: ./{'m' * 300}", "there is no folder"),
    ],
)
def test_what_is_ambiguous_is_refused(scenario, text, words):
    with pytest.raises(UsageError, match=rf"s\.yaml:[2-4]: .*{words}"):
        scenario(text)


REPLAY = '{"prompt": "é", "max_tokens": 3}\n{"prompt": "b", "max_tokens": 4, "at": 2}\n'


def replayed(file):
    return json.dumps([(request.body, request.at) for request in read_replay(file)], sort_keys=True)


@each_way_to_save
def test_a_replay_may_be_saved_in_any_way(write, save):
    assert replayed(write(save(REPLAY))) == replayed(write(REPLAY))


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("\n", "\n \n\ufeff"),
        ("3", "3.0"),
        ("max_tokens", "maxTokens"),
        ("max_tokens", "max_completion_tokens"),
        ('"at"', '"At"'),
        ('"b",', '"b", "messages": null,'),
        (
            '{"prompt": "b", "max_tokens": 4, "at": 2}',
            '{"body": {"prompt": "b", "max_tokens": 4, "at": 2}}',
        ),
    ],
)
def test_another_spelling_gives_the_same_replay(write, usual, other):
    assert usual in REPLAY
    assert replayed(write(REPLAY.replace(usual, other))) == replayed(write(REPLAY))


RULES = """[[rule]]
name = "tier"
pattern = "cache tier is down"
reason = "It is ours."
examples = ["cache tier is down"]
kind = "host-oom"
"""


@pytest.mark.parametrize(
    "content",
    [RULES.encode("utf-16"), RULES.replace("\n", "\r"), RULES.replace("host-oom", "Host_OOM")],
)
def test_rules_may_be_written_in_other_ways(write, content):
    assert asdict(load_rules(write(content)).rules[0]) == asdict(load_rules(write(RULES)).rules[0])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("V0.10.2", "0.10.2"),
        ("0.10", "0.10.0"),
        ("vllm==0.10.2", "0.10.2"),
        ("Image: Org/name:Tag", "image:Org/name:Tag"),
        ("Community_CPU:v0.19.1", "community-cpu:0.19.1"),
    ],
)
def test_a_vllm_may_be_named_in_other_ways(written, meant):
    assert str(parse_spec(written)) == meant
