import gzip
import shlex
import subprocess
import tempfile
from io import BytesIO
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from harness.analysis.log_files.source import Source
from harness.core.compat.flags import PARALLEL_FLAGS, render_flags, with_graph_mode
from harness.core.recording.secrets import secrets_in, without_tokens
from harness.core.topology import Topology
from harness.repro.importing.report import read_report
from harness.scenario.cases import load_cases
from harness.scenario.importing.draft import Draft
from harness.scenario.schema import Scenario
from harness.scenario.values import texts_in, with_values
from harness.scenario.writing import as_yaml
from tests.support import COMMAND, recorded

TOKEN = "hf_" + "Zq7" * 11


@pytest.fixture
def imported(ask, bench):
    def run(text, *options):
        (bench.folder / "text").write_bytes(text if isinstance(text, bytes) else text.encode())
        found = ask("import", bench.folder / "text", *options)
        if found.code != 2:
            (file := bench.folder / "imported.yaml").write_text(found.scenario)
            (case,) = load_cases(file)
            found.keys, found.topology = case.scenario, case.scenario.parallel.topology
            found.notes = "\n".join(found.assumed + found.left_out)
        return found

    return run


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve a/b --tensor-parallel-size 2 -dp=4 -ep --max_num_seqs 8 --enforce-eager",
        "$ vllm serve --enforce-eager a/b -tp 2 \\\n  -dp 4 \\  \n  -ep --max-num-seqs=8 2>&1|tee",
        "vllm serve a/b\n  -tp 2 -dp 4\n  -ep --max-num-seqs 8 --enforce-eager\nand it hangs",
        "(env) me@box:~$ nohup python3 -m vllm.entrypoints.openai.api_server --model='a/b' -tp 2 "
        "-dp 4 -ep --max-num-seqs 8 --enforce-eager --dtype auto --port 9 > log &",
        'A=(-tp 2  # wide\n  "-dp" 4)\nA+=(-ep)\nB=--max-num-seqs\nB+=" 8"\nexport NCCL_X=1\n'
        'unset NCCL_X\nvllm serve a/b "${A[@]}" $B \u2014enforce-eager',
        "I ran `vllm serve a/b -tp 2 -dp 4 -ep --max-num-seqs 8 --enforce-eager`. It's bad.",
        'M=a/b\nexport TP=2\nMORE="-ep --max-num-seqs 8"\ncd x && vllm serve "$M" -tp ${TP} '
        "-dp ${DP:-4} $MORE --enforce-eager # -pp 2",
        "sudo docker run --rm -it --gpus all -p 8000:8000 -v ~/.cache/hf:/root/.cache/hf "
        "vllm/vllm-openai:v0.9.1 --model a/b -tp 2 -dp 4 -ep --max-num-seqs 8 --enforce-eager",
        "docker run --entrypoint bash vllm/vllm-openai -c 'vllm serve a/b -tp 2 -dp 4 -ep "
        "--max-num-seqs 8 --enforce-eager'",
        "vllm\xa0serve \u201ca/b\u201d -tp 2 -dp 4 -ep --max-num-seqs 8 --enforce-eager\r\n",
        "INFO 01-02 03:04:05 [utils.py:1] non-default args: {'model_tag': 'a/b', 'port': 1, "
        "'tensor_parallel_size': 2, 'data_parallel_size': 4, 'enable_expert_parallel': True, "
        "'enforce_eager': True, 'max_num_seqs': 8}",
        "INFO 01-02 03:04:05 api_server.py:1] args: Namespace(host=None, model='a/b', seed=0, "
        "allowed_origins=['*'], config_format=<ConfigFormat.AUTO: 'auto'>, max_num_seqs=8, "
        "swap_space=4, tensor_parallel_size=2, data_parallel_size=4, enable_lora=False, "
        "enable_expert_parallel=True, enforce_eager=True, dispatch_function=<function f at 0x1>)",
        "```yaml\nmodel: a/b\ntensor_parallel_size: 8\nenable-expert-parallel: true\n"
        "max-num-seqs: 8\n```\n```\nvllm serve --config c.yaml -tp 2 -dp 4 --enforce-eager\n```",
    ],
)
def test_every_form_of_one_command_gives_one_scenario(imported, text):
    found = imported(text)
    assert (found.code, found.missing) == (0, [])
    assert (found.keys.model.name, found.keys.mode) == ("a/b", "eager")
    assert found.topology == Topology(dp=4, tp=2, ep=True)
    assert (found.keys.args, found.keys.env) == ({"max-num-seqs": 8}, {})
    assert "the load: none is given" in found.assumed


TEXT = st.text(st.characters(exclude_categories=["Cc", "Cs"]) | st.sampled_from("'\"$`\\ #;"))
VALUE = TEXT.map("v{}".format)
FLAGS = st.fixed_dictionaries(
    {},
    optional={
        "max-num-seqs": st.integers(1, 255),
        "gpu-memory-utilization": st.sampled_from([0.05, 0.5, 0.85]),
        "enable-prefix-caching": st.booleans(),
        "trust-remote-code": st.just(True),
        "chat-template": VALUE,
        "served-model-name": st.lists(VALUE, min_size=2, max_size=3),
        "hf-overrides": st.dictionaries(VALUE, VALUE | st.integers() | st.booleans(), min_size=1),
        "eplb-config.window_size": st.integers(-9, 9),
    },
)
SIZE = st.sampled_from([1, 2, 3, 8])


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.builds(Topology, SIZE, SIZE, SIZE, st.booleans()).filter(lambda t: t.dp * t.tp > t.ep),
    st.sampled_from(["eager", "graph", "piecewise", "full"]),
    FLAGS,
    st.dictionaries(st.sampled_from(["VLLM_USE_V1", "NCCL_ALGO", "MY_OWN"]), VALUE),
    st.integers(0, 9),
    st.sampled_from([" ", " \\\n    "]),
    st.sampled_from(["serve", "module", "docker"]),
    st.booleans(),
)
@pytest.mark.slow
def test_a_scenario_comes_back_from_its_command(topology, mode, args, env, seed, gap, form, under):
    # What looks like a secret is left out on purpose.
    assume(not secrets_in(args | env))
    assume(all(without_tokens(text) == text for text in texts_in(args | env)))
    flags = {flag: getattr(topology, key) for flag, key in PARALLEL_FLAGS.items()} | args
    flags |= {"seed": seed, "enforce-eager": mode == "eager"}
    flags = with_graph_mode(flags, mode) if mode in ("piecewise", "full") else flags
    words = render_flags({k.replace("-", "_") if under else k: v for k, v in flags.items()})
    variables = [f"{name}={shlex.quote(value)}" for name, value in env.items()]
    start = {
        "serve": [*variables, "vllm serve org/model"],
        "module": [*variables, "python -m vllm.entrypoints.openai.api_server --model org/model"],
        "docker": ["docker run", *(f"-e {one}" for one in variables), "vllm/vllm-openai org/model"],
    }[form]
    command = gap.join([*start, *map(shlex.quote, words)])
    with tempfile.TemporaryDirectory() as folder:
        draft = Draft(read_report(Source("", BytesIO(command.encode())), Path(folder), None), None)
        (file := Path(folder, "back.yaml")).write_text(as_yaml(draft.keys))
        back = load_cases(file)[0].scenario
    assert (back.model.name, back.parallel.topology, back.mode) == ("org/model", topology, mode)
    assert (with_values(back.args, {}), with_values(back.env, {}), back.seed) == (args, env, seed)
    assert (draft.missing, draft.gaps, len(draft.left_out)) == ({}, [], form == "docker")


def test_the_command_that_a_case_ran_comes_back(bench, imported):
    keys = {"model": "tiny-moe", "parallel": {"dp": 2, "ep": True}, "seed": 5, "mode": "eager"}
    attempt = bench.run(**keys, args={"max-num-seqs": 7})
    back = imported(shlex.join(attempt.manifest["nodes"][0]["command"])).keys
    assert (back.parallel, back.seed, back.mode) == (Scenario(**keys).parallel, 5, "eager")
    assert (back.model.name, back.model.weights) == (attempt.manifest["model"]["folder"], "dummy")
    assert back.args["max-num-seqs"] == 7


@pytest.mark.parametrize(
    ("name", "topology", "mode", "failure"),
    [
        ("cpu-0.32.0-dp2-ep", Topology(dp=2, ep=True), "eager", "python-exception"),
        ("cpu-0.19.1-dp2-moe", Topology(dp=2), "eager", None),
        ("cpu-0.32.0-tp2-kill1-json", Topology(tp=2), "eager", "peer-lost"),
        ("gpu-0.26.0-dp2-ep-graph.node0", Topology(dp=2, ep=True), "graph", None),
    ],
)
def test_real_logs(imported, name, topology, mode, failure):
    found = imported(gzip.compress(recorded(name)))
    assert (found.topology, found.keys.mode, found.missing) == (topology, mode, [])
    assert found.version.startswith(name.split("-")[1])
    assert (found.failure and found.failure.split()[0]) == failure


def test_a_log_without_its_arguments_says_what_it_lacks(imported):
    lines = recorded("cpu-0.32.0-dp2-ep").splitlines(keepends=True)
    found = imported(b"".join(line for line in lines if b"non-default args" not in line))
    assert (found.topology, found.keys.mode) == (Topology(dp=2, ep=True), "eager")
    assert (found.keys.model.name, found.missing) == ("/srv/models/moe", [])

    found = imported(b"".join(line for line in lines if b" ERROR " in line))
    assert (found.code, sorted(found.missing)) == (1, ["mode", "model"])
    assert found.topology == Topology(dp=2, ep=True)
    assert found.scenario.count("NOT IN THE TEXT") == 2
    assert "does not give" in found.progress


@pytest.mark.parametrize(
    "text",
    [
        'vllm serve a/b "$@"',
        "vllm serve a/b --enable-prefix-caching $EXTRA",
        "vllm serve a/b --max-model-len 32k $EXTRA",
        "I run `vllm serve a/b` with `--tensor-parallel-size 4` and it hangs",
        'TP=2\nif [ -n "$BIG" ]; then\n  TP=8\nfi\nvllm serve a/b -tp $TP',
        'TP=2\n[ -n "$BIG" ] && TP=8\nvllm serve a/b -tp $TP',
        "vllm serve a/b with four GPUs",
        'llm = LLM("a/b", **more)',
    ],
)
def test_what_only_a_run_would_decide_is_not_taken_for_given(imported, text):
    found = imported(text)
    assert (found.code, found.keys.model.name, "topology" in found.missing) == (1, "a/b", True)


def test_a_secret_stays_out_under_another_name(imported):
    found = imported(
        "MY_TOKEN=abcdef123456\nDB_PASS=pa55word vllm serve a/b --root-path /$MY_TOKEN"
    )
    assert (found.keys.args, found.keys.env) == ({}, {})
    assert "abcdef" not in found.scenario


def test_a_flag_with_a_secret_inside_is_left_out_and_listed(imported):
    found = imported("""vllm serve a/b --hf-overrides '{"MY_TOKEN": "abc", "num_layers": 2}'""")
    assert (found.keys.args, found.left_out) == ({}, ["--hf-overrides: a secret"])
    assert "abc" not in found.scenario


def test_a_cut_dump_does_not_pass_for_a_whole_one(imported):
    found = imported("INFO non-default args: {'model': 'a/b', 'tensor_parallel_size': 1")
    assert (found.keys.model.name, sorted(found.missing)) == ("a/b", ["mode", "topology"])


def test_a_whole_report(imported):
    found = imported(f"""### Your current environment
```text
vLLM Version                 : 0.10.2
NCCL_VERSION=2.25.1
```
### Describe the bug
When I use vllm serve with two GPUs, it doesn't start. Here's how:
```bash
export HF_TOKEN={TOKEN} PATH=/opt/bin CUDA_VISIBLE_DEVICES=2,3
VLLM_ALLREDUCE_USE_SYMM_MEM=1
vllm serve a/b -dp 2 --gpu-memory-utilization 0.9 --api-key hunter2hunter2 -O3 \\
  --speculative-config '{{"method": "ngram",
     "num_speculative_tokens": 3}}'
vllm bench serve --num-prompts 64 --max-concurrency 4 --random-input-len 99
```
This one works: `vllm serve a/b --enforce-eager`
```
(EngineCore_DP0 pid=1) ERROR 01-02 03:04:05 [core.py:1] Traceback (most recent call last):
(EngineCore_DP0 pid=1) ERROR 01-02 03:04:05 [core.py:1]   File "/x/vllm/a.py", line 1, in load
(EngineCore_DP0 pid=1) ERROR 01-02 03:04:05 [core.py:1] ValueError: hunter2hunter2 or {TOKEN}
```""")
    assert (found.version, found.topology, found.keys.mode) == ("0.10.2", Topology(dp=2), "graph")
    assert found.keys.env == {"VLLM_ALLREDUCE_USE_SYMM_MEM": "1"}
    drafts = {"method": "ngram", "num_speculative_tokens": 3}
    assert found.keys.args == {"compilation-config": 3, "speculative-config": drafts}
    (load,) = found.keys.load
    assert (load.requests, load.concurrency, load.prompt_tokens) == (64, 4, (99, 99))
    assert "ValueError" in found.failure
    assert "1 other command" in found.scenario
    assert [word for word in ("hunter2", TOKEN) if word in str(vars(found))] == []


def test_docker_options(imported):
    found = imported(
        "docker run -d --shm-size 2g -u 1000 -v /data:/models:ro -v /logs:/logs --env=A=1 -e B "
        "corp.example/vllm:7 /models/m --tokenizer /models/t"
    )
    assert (found.keys.container.image, found.keys.container.user) == (
        "corp.example/vllm:7",
        "1000",
    )
    assert (found.keys.mounts, found.keys.shm_size) == (["/data:/models"], 2 << 30)
    assert (found.keys.model.name, found.keys.env) == ("/models/m", {"A": "1"})
    assert "B: the text does not give its value" in found.left_out


def test_offline_programs(imported):
    found = imported(
        'import os\nos.environ["VLLM_USE_V1"] = "1"\nname = "a/b"\n'
        "llm = LLM(\n  name,  # big\n  tensor_parallel_size=8,\n  enforce_eager=True,\n"
        "  enable_prefix_caching=False, max_num_seqs=size(),\n)\nllm.generate(x, use_tqdm=False)"
    )
    assert (found.keys.entrypoint, found.keys.model.name) == ("offline", "a/b")
    assert (found.topology, found.keys.mode) == (Topology(tp=8), "eager")
    assert (found.keys.args, found.keys.env) == (
        {"enable-prefix-caching": False},
        {"VLLM_USE_V1": "1"},
    )
    assert "--max-num-seqs" in found.notes

    found = imported("python examples/data_parallel.py --model=a/b --dp-size=2 --tp-size=2")
    assert (found.keys.entrypoint, found.topology) == ("offline", Topology(dp=2, tp=2))


def test_nothing_is_run_and_nothing_of_this_machine_is_read(bench, imported, monkeypatch):
    monkeypatch.setenv("MODEL", "mine/own")
    (bench.folder.parent / "private.yaml").write_text("model: mine/own\n")
    found = imported(
        "A=`touch ran` vllm serve $MODEL -tp $(touch ran) --config ../private.yaml "
        "--chat-template '${MODEL}'; touch ran\nLLM(model=open('ran', 'w'))"
    )
    assert not (bench.folder / "ran").exists()
    assert "mine/own" not in found.scenario
    assert (found.code, sorted(found.missing)) == (1, ["mode", "model", "topology"])
    assert found.keys.secret_names == []


def test_a_config_file_beside_the_text(bench, imported):
    (bench.folder / "c.yaml").write_text("model: a/b\ntensor-parallel-size: 4\nport: 1\n")
    found = imported("vllm serve --config /etc/vllm/c.yaml -dp 2")
    assert (found.keys.model.name, found.topology) == ("a/b", Topology(dp=2, tp=4))


def test_what_a_scenario_cannot_have_is_listed(imported):
    found = imported("VLLM_LOGGING_LEVEL=ERROR vllm serve a/b -ep --disable-log-stats --headless")
    assert (found.keys.args, found.keys.env, found.topology) == ({}, {}, Topology())
    names = {note.partition(":")[0] for note in found.left_out}
    assert names == {
        "VLLM_LOGGING_LEVEL",
        "--enable-expert-parallel",
        "--disable-log-stats",
        "--headless",
    }


def test_choosing_a_command_and_a_model(imported):
    text = "vllm serve a/b -tp 2\nvllm serve ./local -tp 4"
    assert imported(text, "--nth", 2).keys.mounts == ["/path/to/local"]
    assert imported(text, "--model", "c/d").keys.model.name == "c/d"
    assert "has 2 commands" in imported(text, "--nth", 3).progress


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no command or log of vLLM"),
        ("I like vllm serve a lot", "no command or log of vLLM"),
        ("vllm serve a/b --x 'open", "a quote at line 1 is never closed"),
        ("vllm serve a/b -tp 0", "parallel cannot be used"),
        ("vllm serve a/b -tp 5000", "parallel cannot be used"),
    ],
)
def test_text_that_gives_no_scenario(imported, text, cause):
    found = imported(text)
    assert (found.code, cause in found.progress) == (2, True)


def test_from_standard_input_to_standard_output():
    done = subprocess.run([COMMAND, "import", "-"], input=b"vllm serve a/b", capture_output=True)
    assert b"\nmodel: a/b\nmode: graph\nload: " in done.stdout


@pytest.mark.parametrize(
    "start", ["MY_OWN='`vllm`' vllm serve", "docker run -e MY_OWN='`vllm`' vllm/vllm-openai"]
)
def test_backticks_in_a_value_are_no_inline_code(tmp_path, start):
    report = read_report(Source("", BytesIO(f"{start} org/model".encode())), tmp_path, None)
    assert Draft(report, None).keys["env"] == {"MY_OWN": "`vllm`"}


@pytest.mark.parametrize(
    ("more", "api"),
    [
        (" --runner pooling", "embeddings"),
        (" --task score", "score"),
        ("\ncurl http://localhost:8000/v1/rerank", "score"),
        ("\nINFO Supported tasks: ['embed', 'token_embed']", "embeddings"),
        ("\nvllm bench serve --backend openai-embeddings --num-prompts 9", "embeddings"),
        ("\nINFO Route: /v1/embeddings, Methods: POST", None),
        ("\nINFO Supported_tasks: ['generate']\nPOST /v1/embeddings", None),
    ],
)
def test_a_pooling_model_gets_its_api(imported, more, api):
    assert imported(f"vllm serve org/model{more}\n").keys.pooling_api == api
