"""Scores from the scenario file to the searches, with doubles of vLLM and of lm-eval."""

import json
import shutil
import sys
import zipfile

import pytest

from fixtures.bundles import make_environment
from harness.core.errors import UsageError
from harness.run.parts import parts_of
from harness.scenario.accuracy import Accuracy
from harness.scenario.cases import load_cases
from harness.scenario.writing import as_yaml, keys_of
from harness.search.bisect.difference import DifferenceSubject, parse_condition
from harness.search.subjects import CaseSubject, can_take_further_loads
from harness.targets import lm_eval
from tests.support import REPOSITORY, cause, events

pytestmark = pytest.mark.usefixtures("_short_waits")

BESIDE = {"task": "sums", "reference": "one_rank", "max_drop": 0.03}
LEAST = {"task": "sums", "min_score": 0.9}


@pytest.fixture
def real(bench):
    """The keys of a model whose weights pass for real."""
    (bench.folder / "model").mkdir()
    (bench.folder / "model/config.json").write_text('{"num_experts": 8}')
    return {"model": "../model"}


@pytest.fixture
def _lm_eval(monkeypatch):
    command = [sys.executable, "-I", "-S", str(REPOSITORY / "fixtures/lm_eval_double.py")]
    monkeypatch.setattr(lm_eval, "lm_eval_command", lambda: command)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"accuracy": {"task": "sums", "max_drop": 0.1}}, "needs a `reference`"),
        ({"accuracy": {"task": "sums", "reference": "eager"}}, "needs `max_drop`"),
        ({"accuracy": {"task": "a,b"}}, "one lm-eval task"),
        ({"accuracy": {"task": "gone.yaml"}}, "there is no file"),
        ({"accuracy": LEAST | {"min_score": 41}}, "min_score"),
        ({"accuracy": LEAST, "model": "tiny-moe"}, "dummy weights"),
        ({"accuracy": LEAST, "entrypoint": "offline"}, "no meaning"),
        ({"accuracy": LEAST, "shutdown": {"when": "startup"}}, "cannot be scored"),
        ({"accuracy": BESIDE, "parallel": {"dp": 1}}, "one rank itself"),
        ({"accuracy": BESIDE, "outputs": {"reference": "0.30.0"}}, "write 0.30.0 in both"),
        ({"load": {"command": ["x"], "figures": {"f1": {}}}}, "add `min` or `max`"),
        ({"load": {"command": ["x"], "figures": {"f1": {"min": 1}}}}, "not told where"),
        ({"accuracy": LEAST, "load": {"api": "embeddings"}}, "cannot score a pooling model"),
        ({"load": {"figures": {"f1": {"min": 1}}}}, "burst takes no `figures`"),
    ],
)
def test_mistakes_are_refused(bench, real, keys, words):
    with pytest.raises(UsageError, match=words):
        load_cases(bench.scenario(**real | keys))


@pytest.mark.usefixtures("_lm_eval")
@pytest.mark.parametrize(
    ("accuracy", "words"),
    [
        ({"task": "misspelt"}, "no such task"),
        (LEAST | {"limit": 25}, "only 24 samples"),
        (LEAST | {"min_score": 0.1}, "even a score of 0 may be chance"),
        (BESIDE | {"limit": 15}, "even a large drop"),
    ],
)
def test_a_task_that_cannot_decide_costs_no_launch(bench, real, accuracy, words):
    attempt = bench.run(accuracy=accuracy, **real)
    assert (attempt.verdict.outcome, events(attempt.folder, "placed")) == ("error", [])
    assert words in attempt.verdict.root_cause.message


def test_a_stand_in_is_not_held_to_the_real_models_score(bench, real):
    assert "dummy" in bench.run(accuracy=BESIDE, stand_in="tiny-moe", **real).verdict.reason
    skipped = bench.run(accuracy=LEAST, model="team/large", stand_in="../model").verdict
    assert "for the real model" in skipped.reason


def test_a_dry_run_names_what_it_would_fetch(bench, real, on_double):
    (case,) = on_double("run", bench.scenario(accuracy=BESIDE, **real), "--dry-run").cases
    names = [download["what"].split(",")[0] for download in case["downloads"]]
    assert names == [f"lm-eval {lm_eval.VERSION} and its dependencies", "the data of the task sums"]
    assert [launch["part"] for launch in case["launches"]] == [None, "reference"]
    assert not (bench.folder / "cache/environments").exists()


def test_further_launches_do_only_what_they_are_for(bench, real):
    keys = {"accuracy": BESIDE | LEAST, "outputs": True, "shutdown": {"restart": True}}
    (case,) = load_cases(bench.scenario(**keys, **real))
    restart, reference = (part.case.scenario for part in parts_of(case).values())
    assert (restart.accuracy, reference.outputs) == (None, None)
    assert reference.accuracy.model_dump(exclude_defaults=True) == {"task": "sums"}
    assert not can_take_further_loads(reference, "0.32.0")


def test_a_written_scenario_keeps_its_bounds(bench, real):
    load = {"command": ["x", "{figures}"], "figures": {"f1": {"min": 0}}}
    (case,) = load_cases(file := bench.scenario(accuracy=BESIDE, load=load, **real))
    file.write_text(as_yaml(keys_of(case.scenario)))
    assert load_cases(file)[0].scenario == case.scenario


@pytest.mark.parametrize("text", ["accuracy<41", "accuracy=0.4", "figures.f1<nan", "acuracy<0.4"])
def test_a_condition_that_makes_no_sense_is_refused(text):
    with pytest.raises(UsageError, match=r"accuracy|figures"):
        parse_condition(text)


def test_a_search_is_refused_a_score_that_the_case_lacks(bench):
    (case,) = load_cases(bench.scenario())
    for text in ("accuracy<0.4", "figures.loss>-1"):
        with pytest.raises(UsageError, match="has no"):
            DifferenceSubject(case, parse_condition(text), bench.settings())


def test_a_task_brings_the_files_that_it_names(tmp_path):
    texts = {"all.yaml": "group: all\ntask: [one]", "base.yaml": "data_files: [data/*.jsonl]"}
    texts |= {"one.yaml": "include: base.yaml\nprocess_docs: !function utils.clean"}
    texts |= {"utils.py": "", "data/a.jsonl": ""}
    (tmp_path / "data").mkdir()
    for name, text in (texts | {"unrelated.yaml": ""}).items():
        (tmp_path / name).write_text(text)
    assert sorted(Accuracy(task="all.yaml").files(tmp_path)) == sorted(tmp_path / n for n in texts)


def test_other_data_make_another_search(bench, real):
    tasks = shutil.copytree(REPOSITORY / "fixtures/tasks", bench.folder / "tasks")
    (case,) = load_cases(bench.scenario(accuracy={"task": "../tasks/choose.yaml"}, **real))
    before = CaseSubject(case).identity()
    (tasks / "sequences.jsonl").write_text("{}")
    assert CaseSubject(case).identity() != before


@pytest.mark.slow
@pytest.mark.usefixtures("_lm_eval")
def test_one_reference_serves_outputs_and_accuracy(bench, real):
    keys = {"outputs": {"reference": "one_rank", "tokens": 2}, "args": {"api-key": "a-long-secret"}}
    attempt = bench.run(accuracy=BESIDE, **keys, **real)
    (score,), verdict = attempt.verdict.scores, attempt.verdict
    assert (verdict.outcome, score.value, score.reference_value) == ("passed", 1, 1)
    assert verdict.outputs.reference == "one_rank"
    assert "a-long-secret" not in (log := (attempt.folder / "accuracy.log").read_text())
    assert "the key is" in log


@pytest.mark.slow
@pytest.mark.usefixtures("_lm_eval")
def test_a_drop_is_bundled_with_its_task(bench, real, ask):
    shutil.copytree(REPOSITORY / "fixtures/tasks", bench.folder / "tasks")
    accuracy = BESIDE | {"task": "../tasks/choose.yaml"}
    attempt = bench.run("second-engine wrong-token", accuracy=accuracy, **real)
    assert (cause(attempt)[0], attempt.verdict.scores[0].value) == ("wrong-output", 0.5)
    assert "accuracy.log" in attempt.verdict.next_steps[0]
    assert ask("bundle", attempt.folder).code == 0
    with zipfile.ZipFile(next(bench.folder.rglob("*.zip"))) as bundle:
        names = bundle.namelist()
    (task,) = [name for name in names if name.endswith("choose.yaml")]
    assert task.replace("choose.yaml", "sequences.jsonl") in names
    assert sum(name.endswith("accuracy.log") for name in names) == 2


@pytest.mark.slow
def test_a_client_reports_figures(bench):
    script = (
        "import sys, urllib.request as web; open(sys.argv[2], 'w').write('{\"f1\": 0.25}');"
        'web.urlopen(sys.argv[1], b\'{"prompt": "a", "max_tokens": 1}\', timeout=60)'
    )
    command = [sys.executable, "-c", script, "{url}/v1/completions", "{figures}"]
    attempt = bench.run(load={"command": command, "figures": {"f1": {"min": 0.5}}})
    assert attempt.verdict.root_cause.message == (
        "figures.f1 is below its min; it is 0.25, against 0.5"
    )


@pytest.mark.slow
@pytest.mark.usefixtures("_lm_eval")
def test_a_comparison_finds_a_drop_and_a_search_its_release(bench, real, ask, bisect):
    old, new = (f"python:{make_environment(bench.folder / v, v)}" for v in ("0.30.0", "0.31.0"))
    keys = {"accuracy": {"task": "sums"}, "parallel": {"dp": 1}}
    file = bench.scenario("in-0.31.0 wrong-token", **keys, **real)
    options = ("--vllm", old, "--vllm", new, "--device", "cpu", "--max-launches", 1)
    (case,) = ask("run", file, *options).comparison["cases"]
    (row,) = [row for row in case["rows"] if row["name"] == "accuracy"]
    assert (row["judgement"], "accuracy<0.5" in json.dumps(case)) == ("regression", True)
    found = bisect(
        file,
        "--versions",
        f"{old},{new}",
        "--when",
        "accuracy<0.5",
        "--min-rate=1",
        "--confidence=0.6",
    )
    assert (found.first_bad, found.error["summary"]) == (new, "accuracy is 0")
