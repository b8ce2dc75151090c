"""No file can exhaust the harness, reach a shell, or lead outside the results folder."""

import json
import os
import sys

import pytest

from harness.analysis.logs.rules import load_rules
from harness.core.errors import UsageError
from harness.run.results import ResultsFolder
from harness.scenario import requests as replay
from harness.scenario.cases import load_cases
from harness.scenario.catalogue import select_cases
from harness.scenario.project import Project


def load(folder, text, name="s"):
    (folder / f"{name}.yaml").write_text(f"model: a/b\n{text}")
    return load_cases(folder / f"{name}.yaml")


def aliases(first, each_level, levels):
    """`each_level` holds a `*` for each alias of the level before it."""
    lines = [f"x-{n + 1}: &a{n + 1} {each_level.replace('*', f'*a{n}')}" for n in range(levels)]
    return "\n".join([f"x-0: &a0 {first}", *lines, f"args: {{a: *a{levels}}}"])


def axes(count, values):
    return f"matrix: {json.dumps({f'env.V{n}': [*range(values)] for n in range(count)})}"


BEYOND_A_LIMIT = {
    "size": ("#" * (1 << 20), "limit of 1 MiB"),
    "aliases of lists": (aliases("a", "[*, *, *, *, *, *]", 30), "limit of 20,000 keys and values"),
    "aliases that merge": (aliases("{a: 1}", "{<<: [*, *, *]}", 30), "limit of 20,000"),
    "aliases of a text": (aliases("a" * 2000, "[*, *]", 10), "written out, .* limit of 1 MiB"),
    "aliases that nest": (aliases("a", "[*]", 50), "deeper than the limit of 40"),
    "an alias in itself": ("args: &a {<<: *a}", "inside what it stands for"),
    "nesting": ("args:\n" + "- " * 100_000, "deeper than the limit of 40"),
    "cases": (axes(20, 10), "a file may have 1000"),
    "axes": (axes(21, 1), "limit of 20"),
    "large cases": (f"{axes(3, 10)}\n{aliases('a', '[*, *, *, *]', 6)}", "limit of 5,000,000"),
    "requests": ("load: {requests: 1e9}", "or equal to 10000"),
    "waves": ("load: {pattern: waves, waves: 1000, requests: 101}", "limit of 100,000"),
    "burst": ("load: {requests: 10001}", "10,000 requests at once"),
    "sweep": (f"load: {{pattern: sweep, sizes: {[10_000] * 11}}}", "limit of 100,000"),
    "tokens": ("load: {output_tokens: 1e12}", "between 1 and 10,000,000"),
    "digits": (f"load: {{requests: {'9' * 5000}}}", "expected a whole number"),
    "padding": (f"outputs: {{padding: 1e6, prompts: {['a'] * 51}}}", "exceed 50,000,000"),
    "duration": ("timeouts: {stall: 1e300}", "limit of 1000h"),
    "rate": ("load: {pattern: poisson, rate: 1e-9}", "limit of 1000h"),
}


@pytest.mark.parametrize(("text", "limit"), BEYOND_A_LIMIT.values(), ids=BEYOND_A_LIMIT)
def test_a_refusal_names_the_limit(tmp_path, text, limit):
    with pytest.raises(UsageError, match=limit):
        load(tmp_path, text)


def test_a_file_may_extend_twenty_others(tmp_path):
    (tmp_path / "0.yaml").write_text("model: a/b")
    for n in range(1, 22):
        (tmp_path / f"{n}.yaml").write_text(f"extends: {n - 1}")
    assert load_cases(tmp_path / "20.yaml")[0].scenario.model.name == "a/b"
    with pytest.raises(UsageError, match="limit of 20 files"):
        load_cases(tmp_path / "21.yaml")


def test_a_replay_has_limits(tmp_path):
    file = tmp_path / "r.jsonl"
    file.write_text('{"prompt": "a"}\n' * 100_001)
    with pytest.raises(UsageError, match="more requests than the limit of 100,000"):
        replay.read_replay(file)
    os.truncate(file, 257 << 20)
    with pytest.raises(UsageError, match="limit of 256 MiB"):
        replay.read_replay(file)


@pytest.mark.parametrize(
    "read",
    [
        lambda file: select_cases(Project(file.parent, None), [str(file)]),
        lambda file: load(file.parent, f"load: {{pattern: replay, file: {file.name}}}"),
        lambda file: load(file.parent, f"load: {{mix: [{{image: {file.name}}}]}}"),
        load_rules,
    ],
    ids=["scenario", "replay", "picture", "rules"],
)
def test_a_pipe_is_not_waited_for(tmp_path, read):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UsageError, match="a pipe or a device"):
        read(tmp_path / "pipe")


def test_each_case_gets_a_folder_of_its_own_among_the_results(tmp_path):
    values = ["..", "../../up", "/etc/x", "a" * 5000, "a" * 5001]
    cases = load(tmp_path, f"matrix: {{env.A: {values}}}\nvariants: {{../..: {{env: {{A: 1}}}}}}")
    for name in ("..", "a b", "a-b", "index.json", "n" * 250, "new\nline", "$(x)", "\u65e5"):
        cases += load(tmp_path, "", name)
    results = ResultsFolder(tmp_path / "results")
    folders = {results.new_folder(case.id).resolve() for case in cases}
    assert (len(folders), {folder.parent for folder in folders}) == (14, {results.folder})
    assert not folders & {results.folder / "index.json"}
    assert max(len(case.id) for case in cases) <= 250


SHELL_TEXT = "a b; touch ran $(touch ran) `touch ran` | '\"\\ > ran * ~ &"
CLIENT = """
import json, psutil, sys, urllib.request
_, url, model, mark, word = sys.argv
request = json.dumps({"model": model, "prompt": [1], "max_tokens": 2}).encode()
json_type = {"Content-Type": "application/json"}
urllib.request.urlopen(urllib.request.Request(url + "/v1/completions", request, json_type)).read()
for process in psutil.process_iter(["environ", "cmdline"]):
    env, words = process.info["environ"] or {}, process.info["cmdline"]
    if env.get("DOUBLE_ID") == mark and "--served-model-name" in words:
        seen = [word, env["TEXT"], words[words.index("--served-model-name") + 1]]
        print(json.dumps(seen))
"""


@pytest.mark.slow
def test_shell_text_and_odd_paths_arrive_as_written(bench, monkeypatch, tmp_path):
    bench.folder = tmp_path / "my project; $(touch ran) 'é'"
    model, results = bench.folder / "scenarios/my model `touch ran`", bench.folder / "my results"
    model.mkdir(parents=True)
    (model / "config.json").write_text('{"max_position_embeddings": 4096}')
    monkeypatch.chdir(bench.folder)
    monkeypatch.setenv("VLLM_HARNESS_CACHE", str(bench.folder / "my cache"))
    attempt = bench.run(
        name="a b; $(touch ran)",
        options={"results": results},
        model={"name": f"./{model.name}", "weights": "dummy"},
        parallel={"tp": 2},
        args={"served-model-name": SHELL_TEXT},
        env={"TEXT": SHELL_TEXT},
        load={"command": [sys.executable, "-c", CLIENT, "{url}", "{model}", bench.id, SHELL_TEXT]},
    )
    assert (attempt.verdict.outcome, attempt.folder.parents[1]) == ("passed", results)
    seen = (attempt.folder / "load0.log").read_text().splitlines()
    assert {*seen} == {json.dumps([SHELL_TEXT] * 3)}
    assert [*tmp_path.rglob("ran")] == []
