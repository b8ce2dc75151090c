"""What a comparison concludes from its launches, and how many it spends."""

from itertools import cycle

import pytest

from benchmarks import upgrade as simulation
from fixtures.comparing import chances_of_a_false_fix, compared, failed, passed
from harness.core.compat.choices import Choices, choices_in
from harness.core.verdict import Outcome, OutputFigures, Verdict, machine_verdict
from harness.search.compare.launch import ComparedLaunch, OutputCheck
from harness.search.compare.options import ComparisonOptions
from harness.search.compare.pair import Side
from harness.search.compare.row import student_bound, surely_more
from harness.search.compare.summary import CaseSummary, Summary
from tests.support import recorded

UPGRADE, PATCH = ComparisonOptions(), ComparisonOptions(is_patch=True)
PASS, FAIL, KNOWN = passed(), failed(), failed(expected=True)
SKIP, ERROR = (
    ComparedLaunch(Verdict(outcome=Outcome.SKIPPED)),
    ComparedLaunch(machine_verdict("no disk")),
)


def run(options, old, new):
    return compared(options, cycle(old).__next__, cycle(new).__next__)


def exit_code(options, *outcomes):
    cases = [CaseSummary("case", outcome, [], [], 0) for outcome in outcomes]
    return Summary({}, options.is_patch, options.margin, cases).exit_code


def rows(pair):
    return {row.name: row for row in pair.rows()}


@pytest.mark.parametrize(
    ("tail", "freedom", "printed"),
    [(0.025, 1, 12.706), (0.025, 2, 4.303), (0.005, 5, 4.032), (0.001, 10, 4.144)],
)
def test_students_bounds_are_those_of_the_tables(tail, freedom, printed):
    assert student_bound(tail, freedom) == pytest.approx(printed, abs=0.001)


def test_fishers_test_is_that_of_the_tea_tasting():
    assert surely_more(4, 4, 0, 4) == pytest.approx(69 / 70)
    assert surely_more(3, 4, 1, 4) == pytest.approx(53 / 70)


@pytest.mark.parametrize(
    ("options", "old", "new", "outcome", "launches", "code"),
    [
        (UPGRADE, [PASS], [PASS], "no-worse", (2, 2), 0),
        (UPGRADE, [PASS], [FAIL], "regression", (3, 3), 1),
        (UPGRADE, [PASS], [KNOWN], "regression", (3, 3), 1),
        (UPGRADE, [failed("leak", "shutdown", expected=True)], [KNOWN], "regression", (3, 3), 1),
        (UPGRADE, [PASS], [FAIL, *[PASS] * 9], "suspect", (6, 6), 1),
        (UPGRADE, [PASS], [SKIP], "regression", (1, 1), 1),
        (UPGRADE, [FAIL], [SKIP], "regression", (1, 1), 1),
        (UPGRADE, [SKIP], [PASS], "not-compared", (1, 1), 3),
        (UPGRADE, [SKIP], [FAIL], "suspect", (1, 1), 1),
        (UPGRADE, [SKIP], [SKIP], "not-compared", (1, 1), 3),
        (UPGRADE, [FAIL], [PASS], "no-worse", (2, 2), 0),
        (UPGRADE, [FAIL], [failed("other")], "fails-on-both", (1, 1), 3),
        (UPGRADE, [KNOWN], [KNOWN], "known-failure", (1, 1), 0),
        (UPGRADE, [PASS, FAIL], [FAIL, PASS], "fails-on-both", (4, 4), 3),
        (UPGRADE, [ERROR], [PASS], "error", (1, 0), 3),
        (UPGRADE, [PASS], [PASS, ERROR], "error", (2, 2), 3),
        (UPGRADE, [PASS, ERROR], [FAIL], "suspect", (2, 1), 1),
        (ComparisonOptions(limit=1), [PASS], [passed(2)], "uncertain", (1, 1), 0),
        (ComparisonOptions(min_launches=8), [PASS], [PASS], "no-worse", (8, 8), 0),
        (PATCH, [FAIL], [PASS], "fixed", (3, 3), 0),
        (PATCH, [KNOWN], [PASS], "fixed", (3, 3), 0),
        (ComparisonOptions(True, confidence=0.99), [FAIL], [PASS], "fixed", (5, 4), 0),
        (PATCH, [FAIL, PASS], [PASS], "fixed", (7, 6), 0),
        (PATCH, [FAIL], [FAIL], "not-fixed", (1, 1), 1),
        (PATCH, [FAIL], [PASS, PASS, FAIL], "not-fixed", (3, 3), 1),
        (PATCH, [FAIL], [failed("other", "shutdown")], "fails-differently", (1, 1), 1),
        (PATCH, [FAIL, *[PASS] * 40], [PASS], "unproven", (30, 30), 1),
        (PATCH, [PASS], [PASS], "does-not-reproduce", (10, 2), 1),
        (PATCH, [PASS], [FAIL], "regression", (3, 3), 1),
        (PATCH, [FAIL], [PASS, ERROR], "error", (2, 2), 3),
    ],
)
def test_verdicts(options, old, new, outcome, launches, code):
    pair = run(options, old, new)
    assert (pair.outcome(), (len(pair.old), len(pair.new))) == (outcome, launches)
    assert exit_code(options, pair.outcome()) == code


def test_one_case_without_an_answer_keeps_the_run_from_passing():
    assert exit_code(UPGRADE, "no-worse", "error") == 3
    assert exit_code(UPGRADE, "regression", "error") == 1
    assert exit_code(UPGRADE, "no-worse", "not-compared") == 0
    assert exit_code(PATCH, "fixed", "does-not-reproduce") == 0
    assert exit_code(PATCH, "fixed", "not-fixed") == 1


def test_a_fix_comes_with_its_confidence_and_the_doubt_about_the_rate():
    row = rows(run(PATCH, [FAIL], [PASS]))["verdict"]
    assert row.change == "confidence 95%"
    assert "3 of 3 runs (95% interval 44% to 100%)" in row.notes[-1]
    assert "rules out a rate of 63% or more" in row.notes[-1]


@pytest.mark.parametrize(
    ("old", "new", "judgement", "when"),
    [
        ([1, 1.01], [1.01, 1], "same", None),
        ([1, 1.01], [1.05, 1.06], "same", None),
        ([1, 1.01], [1.21, 1.2], "regression", "throughput<727"),
        ([1.21, 1.2], [1, 1.01], "better", "throughput>727"),
        ([1, 2], [2, 1], "uncertain", None),
        ([1, 2], [1.3, 2.6], "uncertain", None),
    ],
)
def test_a_figure_is_called_only_where_the_noise_allows(old, new, judgement, when):
    row = rows(run(UPGRADE, map(passed, old), map(passed, new)))["throughput"]
    assert (row.judgement, row.when and row.when[:14]) == (judgement, when)
    assert row.numbers["interval"][0] < row.numbers["ratio"] < row.numbers["interval"][1]


def test_no_launch_is_spent_on_noise_that_none_could_overcome():
    assert len(run(UPGRADE, map(passed, [1, 2]), map(passed, [1.2, 2.4])).new) == 2


def test_a_machine_that_slows_down_steadily_raises_no_alarm():
    slowness = (1.15**launch for launch in range(20))
    assert compared(UPGRADE, *[lambda: passed(next(slowness))] * 2).outcome() == "uncertain"


@pytest.mark.slow
def test_a_slice_of_the_simulation():
    assert simulation.speeds(100, 0.05, 1.0)[0]["regression"] < 0.05
    assert simulation.speeds(40, 0.05, 1.2)[0]["regression"] > 0.95
    assert (
        0.03
        < max(chances_of_a_false_fix(ComparisonOptions(True, limit=15), simulation.RATES))
        < 0.05
    )


def answering(apart, is_telling=True):
    launch, difference = passed(), "in 1 of 8 answers" if apart > 0.5 else None
    launch.has_outputs = True
    launch.outputs = OutputCheck(OutputFigures(None, 8, 0, apart), difference, is_telling)
    return launch


@pytest.mark.parametrize(
    ("old", "new", "judgement", "launches"),
    [
        (0, [answering(0.1)], "same", 2),
        (0, [answering(0, is_telling=False)], "uncertain", 2),
        (0, [answering(3)], "regression", 2),
        (0.4, [answering(0.6)], "regression", 4),
        (0.6, [answering(0.6)], "uncertain", 2),
        (0, [answering(3), *[answering(0)] * 9], "suspect", 6),
    ],
)
def test_outputs_are_judged_beside_those_of_olds_own_launches(old, new, judgement, launches):
    reference = passed()
    reference.has_outputs = True
    pair = run(UPGRADE, [reference, *[answering(old)] * 9], new)
    assert (rows(pair)["outputs"].judgement, len(pair.new)) == (judgement, launches)


def choosing(kv_tokens=1000, **settings):
    launch = passed()
    launch.choices = Choices(settings, kv_tokens)
    return launch


@pytest.mark.parametrize(
    ("tokens", "judgement"),
    [([1004], "same"), ([950], "changed"), ([800], "regression"), ([800, 1000], "uncertain")],
)
def test_a_smaller_kv_cache(tokens, judgement):
    assert (
        rows(run(UPGRADE, [choosing()], map(choosing, tokens)))["kv_cache"].judgement == judgement
    )


def test_only_choices_that_really_changed_are_marked():
    old = [choosing(attention="Flash Attention", moe="A", a="1", b="1", own=n) for n in "12"]
    new = [choosing(attention="FLASH_ATTN", a="1", b="2", c="1", own=n) for n in "34"]
    pair = run(UPGRADE, old, new)
    pair.translated = {Side.OLD: [], Side.NEW: ["--x is set through --y in this vLLM"]}
    found = {row.name: (row.judgement, row.when) for row in pair.rows()[9:]}
    assert found == {
        "attention": ("same", None),
        "moe": ("not-compared", None),
        "b": ("changed", "b=2"),
        "flags": ("changed", "flags=--x"),
    }
    assert pair.outcome() == "no-worse"


@pytest.mark.parametrize(
    ("log", "tokens", "expected"),
    [
        (
            "cpu-0.19.1-dp2-ep",
            524288,
            {"all2all": "naive", "moe": "CPU", "async_scheduling": "disabled", "model": None},
        ),
        (
            "cpu-0.32.0-dp2-ep",
            524288,
            {"all2all": "allgather_reducescatter", "attention": None, "model_runner": "V1"},
        ),
        (
            "gpu-0.26.0-dp2-ep-graph.node0",
            97648,
            {
                "attention": "FLASH_ATTN",
                "moe": "TRITON",
                "all_reduce": "PYNCCL for dp; PYNCCL for ep",
                "compilation_config.cudagraph_mode": "FULL_AND_PIECEWISE",
                "structured_outputs_config.backend": "auto",
                "compilation_config.cache_dir": None,
            },
        ),
    ],
)
def test_choices_are_read_from_real_logs(log, tokens, expected):
    choices = choices_in(recorded(log).decode().split("\n"))
    assert choices.kv_tokens == tokens
    assert {name: choices.settings.get(name) for name in expected} == expected


def test_an_engine_that_counts_blocks_and_a_torn_config():
    choices = choices_in(
        [
            "Initializing an LLM engine (v0.6.4) with config: a=1, b=B(c={'d': [1, ",
            "Maximum concurrency for 4096 tokens per request: 2.50x",
        ]
    )
    assert (choices.kv_tokens, choices.settings["a"]) == (10240, "1")
