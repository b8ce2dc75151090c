"""Whole comparisons with the test double, and the bisections that they lead to."""

import json
import shlex
import signal
import subprocess
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from fixtures.bundles import make_environment
from fixtures.slurm import private_slurm
from harness.backends.host.leases import Lease
from harness.cli.main import main
from harness.nightly.runs import runs_in
from harness.run.load.patterns import batches, context_of
from harness.scenario.cases import load_cases
from harness.scenario.project import find_project
from harness.search.compare import comparison
from harness.search.compare.launch import measured
from harness.search.compare.options import Sides, sides_of
from harness.search.compare.row import Judgement, Row
from harness.search.compare.summary import bisect_command
from tests.support import COMMAND, execute

pytestmark = pytest.mark.usefixtures("_short_waits")

VERSIONS = ("0.30.0", "0.31.0", "0.32.0")
ONE_RANK = {"parallel": {"dp": 1}}
IDLE = "--- /dev/null\n+++ b/vllm/idle.py\n@@ -0,0 +1 @@\n+IDLE = True\n"
FIX = """--- a/vllm/common.py
+++ b/vllm/common.py
@@ -18,2 +18,3 @@
 ]
+_FAULTS = []
 _name = "APIServer"
"""


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    """The later two have lost a flag and renamed another."""
    folders = [make_environment(tmp_path_factory.mktemp("vllm"), v) for v in VERSIONS]
    for number, folder in enumerate(folders):
        package = next(folder.glob("lib/*/site-packages/vllm"))
        own = ["enable-log-requests"] if number else ["disable-log-requests", "max-num-seqs"]
        for file, flags in (("engine/arg_utils.py", own), ("entrypoints/cli_args.py", ["port"])):
            (package / file).parent.mkdir()
            (package / file).write_text("".join(f'add_argument("--{flag}")\n' for flag in flags))
        source = (package / "main.py").read_text()
        (package / "main.py").write_text(source.replace("parse_args()", "parse_known_args()[0]"))
    return [f"python:{folder}/bin/python" for folder in folders]


@pytest.fixture
def compare(bench, targets, capsys):
    def run(*options, sides=(targets[0], targets[-1])):
        named = [f"--vllm={side}" for side in sides]
        code = main(["run", "case", "--json", "--device=cpu", *named, *map(str, options)])
        printed = capsys.readouterr()
        assert bench.processes() == []
        answer = SimpleNamespace(**json.loads(printed.out or "{}"), code=code, text=printed.err)
        if printed.out:
            case = answer.comparison["cases"][0]
            answer.outcome, answer.rows = case["outcome"], {r["name"]: r for r in case["rows"]}
        return answer

    return run


@pytest.fixture
def first_bad(bisect, targets):
    """Runs the command that a row gives, with the version between the two added."""

    def run(row):
        words = shlex.split(row["bisect"], comments=True)[2:]
        words[words.index("--versions") + 1] = ",".join(targets)
        found = bisect(*words, "--confidence", "0.8")
        assert found.outcome == "found", found.progress
        return targets.index(found.first_bad)

    return run


@pytest.mark.slow
def test_one_table_from_one_lease_and_its_differences_are_bisected(
    bench, compare, first_bad, monkeypatch
):
    (bench.folder / "model").mkdir()
    (bench.folder / "model/config.json").write_text("{}")
    faults = "in-0.32.0 wrong-token small-kv-cache@0.31.0,0.32.0 flashinfer@0.32.0"
    bench.scenario(faults, model="../model", args={"disable-log-requests": True}, **ONE_RANK)
    leases, enter = [], Lease.__enter__
    monkeypatch.setattr(Lease, "__enter__", lambda lease: leases.append(lease) or enter(lease))
    found = compare()
    assert (found.code, len(leases)) == (1, 1)
    assert [attempt["side"] for attempt in found.attempts] == ["old", "new", "old", "new"]
    expected = {"verdict": "same", "outputs": "regression", "kv_cache": "regression"}
    expected |= {"attention": "changed", "flags": "changed"}
    assert {name: found.rows[name]["judgement"] for name in expected} == expected
    assert len(found.rows["throughput"]["numbers"]["interval"]) == 2
    assert "NEW does not take these as written: --disable-log-requests" in found.text

    folder = bench.folder / found.results
    assert json.loads((folder / "comparison.json").read_text()) == found.comparison
    assert "| `524,288 tokens` | `262,144 tokens` |" in (folder / "comparison.md").read_text()
    assert ElementTree.parse(folder / "junit.xml").find(".//failure").get("message") == "regression"
    assert runs_in(folder.parent) == []
    assert main(["report", str(folder)]) == 2
    culprits = {name: first_bad(found.rows[name]) for name in list(expected)[1:]}
    assert culprits == {"outputs": 2, "kv_cache": 1, "attention": 2, "flags": 1}


@pytest.mark.slow
def test_a_case_that_new_skips_is_a_regression(bench, compare, first_bad):
    bench.scenario(args={"max-num-seqs": 8}, **ONE_RANK)
    found = compare()
    assert (found.code, found.outcome, len(found.attempts)) == (1, "regression", 2)
    assert "NEW: vLLM 0.32.0 lacks --max-num-seqs" in found.text
    assert first_bad(found.rows["verdict"]) == 1


def test_old_is_not_launched_when_new_cannot_be_had(bench, compare, targets):
    bench.scenario()
    found = compare(sides=(targets[0], "python:/bin/false"))
    assert (found.code, found.outcome) == (3, "error")
    assert [(a["side"], a["outcome"]) for a in found.attempts] == [("new", "error")]


@pytest.mark.slow
def test_a_failure_that_is_known_only_of_new_is_a_regression(bench, compare, first_bad):
    known = {"kind": "python-exception", "message": "Not", "versions": ">=0.31", "reason": "Known."}
    bench.scenario("exception:0:load@0.31.0,0.32.0", known_failure=known, **ONE_RANK)
    found = compare("--confidence", "0.8")
    assert (found.code, found.outcome) == (1, "regression")
    assert "NEW (known): python-exception on rank 0" in found.text
    assert first_bad(found.rows["verdict"]) == 1


@pytest.mark.slow
def test_a_slowdown_is_caught_and_bisected(bench, compare, first_bad):
    """So large that a busy machine cannot hide it. The benchmark has one of 20%."""
    load = {"requests": 1, "prompt_tokens": 16, "output_tokens": 1}
    bench.scenario("slow-stream@0.31.0,0.32.0", load=load, **ONE_RANK)
    found = compare("--margin=90", "--max-launches=12")
    # The launches end with the first of these that is certain.
    rows = [found.rows[name] for name in ("throughput", "e2e_p50")]
    slower = [row for row in rows if row["judgement"] == "regression"]
    assert (found.code, first_bad(slower[-1])) == (1, 1)


@pytest.mark.slow
def test_a_patch_that_mends_and_one_that_does_nothing(bench, compare, targets):
    bench.scenario("exception:0:load", **ONE_RANK)
    (bench.folder / "idle.patch").write_text(IDLE)
    (bench.folder / "fix.patch").write_text(FIX)
    found = compare("--patch", "fix.patch", "--against-base", sides=targets[:1])
    assert (found.code, found.outcome, len(found.attempts)) == (0, "fixed", 6)
    assert found.rows["verdict"]["numbers"]["confidence"] == 0.95
    found = compare("--patch", "idle.patch", sides=targets[:1] * 2)
    assert (found.code, found.outcome, len(found.attempts)) == (1, "not-fixed", 2)


@pytest.mark.slow
def test_under_slurm_both_sides_run_in_one_job(bench, compare, monkeypatch):
    bench.scenario(**ONE_RANK)
    with private_slurm() as slurm:
        for name, value in slurm.variables.items():
            monkeypatch.setenv(name, value)
        found = compare("--runtime=slurm", "--max-launches=1")
        assert slurm.live_jobs() == []
    manifests = [json.loads(f.read_text()) for f in bench.folder.glob("results/*/*/manifest.json")]
    assert (found.code, len(manifests), len({m["job"] for m in manifests})) == (0, 2, 1)


@pytest.mark.slow
def test_an_interrupted_comparison_leaves_no_green(bench, targets):
    bench.scenario(load={"pattern": "soak", "duration": 600})
    command = [COMMAND, "run", "case", "--device=cpu", *(f"--vllm={t}" for t in targets[:2])]
    with subprocess.Popen(command) as process:
        folder = bench.wait_for_event("ready").parent
        process.send_signal(signal.SIGTERM)
    assert (process.returncode, bench.processes()) == (143, [])
    assert json.loads((folder / "comparison.json").read_text())["exit_code"] == 3


def test_a_base_that_moved_before_the_patch_was_laid_is_an_error(
    bench, compare, targets, monkeypatch
):
    bench.scenario()
    moved = Sides(*(bench.settings(vllm=target) for target in targets[:2]), is_patch=True)
    monkeypatch.setattr("harness.cli.compare.sides_of", lambda *_: moved)
    found = compare()
    assert (found.code, "different builds, 0.30.0 and 0.31.0" in found.text) == (3, True)


@pytest.mark.slow
def test_memory_that_old_left_on_a_gpu_is_not_blamed_on_new(
    bench, compare, simulate_gpus, monkeypatch
):
    simulate_gpus(1)
    monkeypatch.setattr(comparison, "_MEMORY_PATIENCE", 0.1)
    bench.scenario("leak-gpu:0@0.30.0", **ONE_RANK)
    found = compare("--device=cuda")
    assert (found.code, [a["outcome"] for a in found.attempts]) == (3, ["failed", "error"])
    assert "have not got their memory back" in found.text


@pytest.mark.slow
def test_a_gpu_that_has_failed_is_not_given_to_the_next_case(bench, compare, simulate_gpus):
    simulate_gpus(1)
    bench.scenario("xid-79:0:load@0.30.0", mode=["eager", "graph"], **ONE_RANK)
    found = compare("--device=cuda")
    assert (found.code, {attempt["outcome"] for attempt in found.attempts}) == (3, {"error"})
    assert found.text.count("Starting case") == 1
    assert "too few GPUs are left" in found.text


def test_rounds_have_new_prompts_and_fixed_ones_are_sent_once(bench):
    (bench.folder / "one.jsonl").write_text('{"prompt": "a"}')
    loads = [{"limits": {"ttft": 1}}, {"pattern": "replay", "file": "../one.jsonl"}]
    (case,) = load_cases(bench.scenario(load=loads))
    plan = measured(case, "cpu", tiny=False)
    loads = plan.case.scenario.load
    assert plan.origins == [None, None, 0, 1, 0, 0]
    assert [load.limits.ttft for load in loads] == [None, None, 1, None, 1, 1]
    prompts = [
        str(request.body["prompt"])
        for index, load in enumerate(loads)
        for batch in batches(load, context_of(plan.case, index, False))
        for request in batch.requests
    ]
    assert len(set(prompts)) == len(prompts) == 41


@pytest.mark.parametrize(
    ("named", "options", "old", "is_patch"),
    [
        (["pr:7"], {}, "a" * 40, True),
        (["a" * 40, "pr:7"], {}, "a" * 40, True),
        (["0.11.0", "pr:7"], {}, "0.11.0", False),
        (["v0.11", "0.11.0"], {"patch": "x"}, "v0.11", True),
        (["0.10.0", "0.11.0"], {"patch": "x"}, "0.10.0", False),
        (["0.11.0", "0.11.0"], {}, "0.11.0", False),
    ],
)
def test_the_patch_goes_on_new_only(bench, monkeypatch, named, options, old, is_patch):
    monkeypatch.setattr(
        "harness.search.compare.options.base_of",
        lambda spec, *_: "a" * 40 if spec == "pr:7" else None,
    )
    found = sides_of(named, bench.settings(vllm=named[-1], **options))
    assert (found.old.vllm, found.old.patch, found.is_patch) == (old, None, is_patch)
    assert (found.new.vllm, bool(found.new.patch)) == (named[-1], bool(options))


@pytest.mark.parametrize(
    ("ends", "words"),
    [
        (("0.10.1", "0.11.0"), "--good 0.10.1 --bad 0.11.0"),
        (("0.11.0", "0.10.1"), "--good 0.11.0 --bad 0.10.1 --find-fix"),
        (("0.11.0", "nightly"), "--good 0.11.0 --bad nightly --repo vllm"),
        (("0.11.0", "image:a/b"), "--versions 0.11.0,image:a/b"),
    ],
)
def test_the_command_for_bisect(bench, ends, words):
    (case,) = load_cases(bench.scenario())
    row = Row("a", "a", "", "", Judgement.CHANGED, when="a=$(b)")
    command = bisect_command(case, row, ends, bench.settings(tiny=True), find_project(bench.folder))
    assert command.startswith(
        f"vllm-harness bisect case {words} --when 'a=$(b)' --device cpu --tiny"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --vllm 1.0 --vllm 2.0 --vllm 3.0", "twice at most"),
        ("run --vllm 1.0 --against-base", "needs --patch"),
        ("run --vllm 1.0 --vllm nonsense", "is not a release"),
        ("run --vllm 1.0 --vllm 2.0 --retries 1", "--retries does not go with"),
        ("run --vllm 1.0 --vllm 2.0 --margin 0.1", "is a percentage"),
        ("run --vllm 1.0 --vllm 2.0 --repeat 3 --max-launches 2", "cannot be less"),
        ("run --margin 5", "need a second --vllm"),
        ("bisect --bad 1.0 --when slow", "is no condition"),
        ("bisect --bad 1.0 --when thruput<5", "did you mean 'throughput'"),
        ("bisect --bad 1.0 --when throughput<nan", "and a number"),
        ("bisect --bad 1.0 --when throughput.2<5", "has no load 2"),
        ("bisect --bad 1.0 --when outputs!=nowhere", "is not the recording"),
    ],
)
def test_mistakes_are_named_before_anything_is_made(bench, capsys, words, message):
    bench.scenario()
    assert main([*words.split(), "case", "--device=cpu"]) == 2
    assert message in capsys.readouterr().err
    assert not (bench.folder / "results").exists()


@pytest.mark.slow
def test_pytest_does_not_drop_a_second_vllm(bench):
    bench.scenario()
    done = execute(*bench.pytest_command(*["--vllm", f"python:{bench.double}"] * 2))
    assert done.returncode == 4
    assert "only `vllm-harness run` compares" in done.stderr
