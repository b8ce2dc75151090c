"""The built-in rules, and a user's own."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.logs import (
    ANSWERED,
    API,
    API_FRAMES,
    READY,
    crashed,
    failure,
    logged,
    started,
    starting,
    traceback,
    worker,
)
from harness.analysis.logs.keywords import required_words
from harness.analysis.logs.rules import built_in_rules, load_rules
from harness.analysis.reports.failures import describe_log
from harness.core.errors import UsageError
from tests.support import diagnose

RULES = built_in_rules().rules
MINE = """
[[rule]]
name = "mine"
pattern = 'cache tier \\d is down'
reason = "Ours."
examples = ["cache tier 2 is down"]
"""


@pytest.fixture
def own(tmp_path):
    def load(text):
        (tmp_path / "rules.toml").write_text(text)
        return load_rules(tmp_path / "rules.toml")

    return load


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_each_rule_decides_its_examples(rule):
    assert rule.reason
    assert rule.examples
    assert [other.name for other in RULES].count(rule.name) == 1
    for example in rule.examples:
        lines = (
            traceback(example, rule.frames or API_FRAMES)
            if rule.scope == "exception"
            else [example]
        )
        verdict = diagnose([*started(), *lines, *logged(API, 99, "Much later")])
        found = [failure.rule for failure in (verdict.root_cause, *verdict.notes) if failure]
        assert found == ([] if rule.role == "harmless" else [rule.name])
        is_failure = rule.role not in ("harmless", "note") and rule.kind != "forced-kill"
        if "NCCL WARN Cuda failure 2" not in example:  # a warning, which vLLM can survive
            assert (verdict.root_cause is not None) == is_failure
        if rule.role == "harmless":
            assert built_in_rules().echo(example) is rule


def test_every_line_rule_can_be_skimmed_for():
    assert [rule.name for rule, words in built_in_rules().line_words() if not words] == []


def test_no_line_rule_is_tried_on_every_line_that_says_error():
    assert [rule.name for rule, words in built_in_rules().line_words() if "error" in words] == []


PATTERNS = st.recursive(
    st.sampled_from(["abc", "Bcd", "a", "[ab]", "[^a]", r"\d", ".", '"', "é", "(?!x)"]),
    lambda inner: st.one_of(
        st.lists(inner, min_size=2, max_size=4).map("".join),
        st.lists(inner, min_size=2, max_size=3).map(lambda some: f"(?:{'|'.join(some)})"),
        st.tuples(inner, st.sampled_from(["?", "{0,2}", "{1,2}?"])).map(lambda p: "(%s)%s" % p),  # noqa: UP031
    ),
    max_leaves=8,
)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=150)
@given(PATTERNS, st.data())
def test_every_match_holds_one_of_the_required_words(pattern, data):
    text = data.draw(st.from_regex(pattern, fullmatch=True))
    assert any(word in text.lower() for word in required_words(pattern) or [""])


def test_a_rule_of_ones_own_finds_a_line(own):
    rules = own(MINE + 'kind = "hang"\nadvice = "Restart it."')
    log = [*started(), *logged(API, 9, "cache tier 3 is down")]
    assert diagnose(log).outcome == "passed"
    verdict = diagnose([*log, ANSWERED], rules=rules)
    assert (verdict.root_cause.rule, verdict.root_cause.kind) == ("mine", "hang")
    assert verdict.next_steps == ["Restart it."]


def test_its_reason_and_its_phase_are_shown_and_no_rank_is_called_silent(own):
    log = [*starting(), *logged(worker(0), 4, "cache tier 2 is down"), READY, ANSWERED]
    verdict = diagnose(log, rules=own(MINE + "kind = 'peer-lost'"))
    assert (verdict.root_cause.phase, verdict.root_cause.rank) == ("startup", 0)
    assert verdict.silent_ranks == []
    assert "rule:     mine: Ours." in describe_log(verdict)


@pytest.mark.parametrize(("keys", "outcome"), [("", "error"), ("machine = false", "failed")])
def test_a_kind_that_is_the_machines_implies_that(own, keys, outcome):
    rules = own(f"{MINE}kind = 'disk-full'\n{keys}")
    assert diagnose([*started(), "cache tier 2 is down"], rules=rules).outcome == outcome


def test_but_not_in_a_prompt(own):
    log = [*started(), "Generated text: cache tier 3 is down"]
    assert diagnose(log, rules=own(MINE)).outcome == "passed"


def test_a_rule_of_ones_own_comes_first(own):
    log = crashed("RuntimeError: CUDA error: cache tier 1 is down")
    assert diagnose(log, rules=own(MINE + 'kind = "host-oom"')).root_cause.kind == "host-oom"


@pytest.mark.parametrize(
    "lines",
    [
        failure(API, 9, "OSError: cache tier 1 is down", API_FRAMES),
        ["cache tier 1 is down, CUDA error: just a drill"],
        logged(API, 9, "cache tier 1 is down", level="ERROR"),
    ],
)
def test_what_is_called_harmless_stays_in_sight(own, lines):
    assert diagnose([*started(), *lines]).outcome != "passed"
    verdict = diagnose([*started(), *lines], rules=own(MINE + 'role = "harmless"'))
    assert (verdict.outcome, [note.rule for note in verdict.notes]) == ("passed", ["mine"])


def test_a_harmless_error_does_not_hide_the_death_that_it_causes(own):
    log = crashed("OSError: cache tier 1 is down")
    assert diagnose(log, rules=own(MINE + 'role = "harmless"')).outcome == "failed"


def test_a_run_goes_by_the_projects_rules(bench):
    pattern = "Starting to load model"
    rule = MINE.replace("cache tier \\d is down", f"{pattern} .").replace("cache tier 2", pattern)
    (bench.folder / "mine.toml").write_text(rule + 'kind = "model-load"')
    (bench.folder / "pyproject.toml").write_text('[tool.vllm-harness]\nrules = "mine.toml"')
    bench.scenario()
    verdict = bench.run(parallel={}).verdict
    assert (verdict.outcome, verdict.root_cause.rule) == ("failed", "mine")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- name: yaml", "must be TOML"),
        ("[rule]\nname = 'a'", "two pairs of brackets"),
        ("[[rules]]", "unknown key 'rules'"),
        ("format = 2", "format 1 only"),
        (MINE.replace("reason", "reasons"), r"rule 1 \(mine\): unknown key .*'reason'"),
        (MINE.replace('reason = "Ours."', ""), "'reason' is missing"),
        (MINE + "kind = 'gpu-omm'", "did you mean 'gpu-oom'"),
        (MINE + "fatal = 'yes'", "fatal must be true or false"),
        (MINE + "fatal = true\nrole = 'harmless'", "cannot be fatal"),
        (MINE.replace("\\d", "("), "no regular expression"),
        (MINE.replace("\\d", "9"), "does not match the example"),
        (MINE.replace("down'", "down|'"), "matches any line"),
        (MINE.replace("'cache", "'pid.*cache").replace('["', f'["{API}'), "needs the prefix"),
        (MINE + MINE, "rule 2 .*another rule has this name"),
    ],
)
def test_a_mistake_is_named(own, text, message):
    with pytest.raises(UsageError, match=f"rules.toml: .*{message}"):
        own(text)
