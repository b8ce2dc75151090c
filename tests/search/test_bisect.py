"""What a bisection counts as the bug, how it resumes, and what it reports."""

import json
import os
import pty
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from fixtures.bundles import make_environment
from harness.analysis.reports import markdown
from harness.analysis.reports.attempt import Attempt
from harness.core.verdict import Check, Failure, Outcome, Status, Verdict
from harness.search.subjects import BugFilter, as_trial, bug_in
from harness.search.trial import Bug
from tests.support import COMMAND, REPOSITORY, wait_until

LABELS = ("--versions", "a,b,c,d,e,f")
PLAIN = ("--no-install", *LABELS)


def from_d(name):
    return name >= "d"


@pytest.mark.usefixtures("_short_waits")
@pytest.mark.slow
def test_a_case_is_bisected_for_the_same_bug_only(bisect, bench):
    versions = ["0.7.0", "0.20.0", "0.21.0", "0.22.0", "0.23.0"]
    targets = [f"python:{make_environment(bench.folder / v, v)}" for v in versions]
    bench.scenario("exception:1:load@0.22.0,0.23.0 other-exception:0:startup@0.21.0")
    options = ("--confidence", "0.7", "--fresh-servers")
    found = bisect("case", "--versions", ",".join(targets), *options)
    assert (found.outcome, found.first_bad, found.code) == ("untestable", None, 1)
    assert (found.last_good, found.candidates) == (targets[1], targets[2:4])
    assert "NotImplementedError" in found.error["summary"]
    reasons = [row["untestable"] for row in found.evidence]
    assert "lacks --data-parallel-size" in reasons[0]
    assert "TypeError: bad operand" in reasons[2]
    assert "vllm serve tiny-moe --seed" in found.markdown
    assert "--port" not in found.markdown
    folder = Path(found.journal).parent
    assert len(list(folder.glob("*/*/verdict.json"))) == found.runs
    assert (folder / "report.md").read_text() == found.markdown
    assert bench.processes() == []


def judged(bug_filter, failed, *messages, outcome=Outcome.FAILED, part=None):
    """The checks before the failed one have passed. Each message is its own signature."""
    first, *others = (Failure(kind="hang", message=m, signature=m) for m in messages)
    checks = dict.fromkeys(Check, Status.PASSED) | {Check(failed): Status.FAILED}
    verdict = Verdict(
        outcome=outcome, checks=checks, root_cause=first, other_failures=others, part=part
    )
    manifest = {"topology": {}, "gpus": [], "device": "cpu", "mode": "eager"}
    manifest["scenario"] = {"entrypoint": "offline"}
    return as_trial("a", Attempt("case", manifest, verdict), bug_filter)


UNDER_LOAD = BugFilter(bug=Bug("the bug", signature="bug", check="load"))


@pytest.mark.parametrize(
    ("bug_filter", "failure", "result"),
    [
        (UNDER_LOAD, ("startup", "bug"), "reproduced"),
        (UNDER_LOAD, ("load", "other", "bug"), "reproduced"),
        (UNDER_LOAD, ("startup", "other"), "untestable"),
        (UNDER_LOAD, ("load", "other"), "untestable"),
        (UNDER_LOAD, ("shutdown", "other"), "clean"),
        (BugFilter(any_failure=True, bug=UNDER_LOAD.bug), ("startup", "other"), "reproduced"),
        (BugFilter(may_learn=True), ("load", "other"), "reproduced"),
        (BugFilter(may_learn=False), ("load", "other"), "untestable"),
        (BugFilter(text="needle", may_learn=True), ("load", "other"), "untestable"),
        (BugFilter(text="needle", bug=UNDER_LOAD.bug), ("load", "a needle"), "reproduced"),
    ],
)
def test_which_failures_are_the_bug(bug_filter, failure, result):
    assert judged(bug_filter, *failure).result == result


def test_neither_the_machine_nor_a_broken_reference_is_evidence():
    assert judged(UNDER_LOAD, "load", "bug", outcome=Outcome.ERROR).result == "error"
    assert judged(UNDER_LOAD, "shutdown", "other", part="reference").result == "untestable"


@pytest.mark.parametrize(
    ("entrypoint", "ran", "shown"),
    [
        (None, "/env/bin/vllm serve /hub/m", "vllm serve org/m"),
        (["/start.sh"], "/start.sh /hub/m", "/start.sh org/m"),
        (["/start.sh"], "/env/bin/vllm serve /hub/m", "vllm serve org/m"),  # without its image
        (
            ["python", "-m", "server", "--model={model}", "-v"],
            "python -m server --model=/hub/m -v",
            "python -m server --model=org/m -v",
        ),
    ],
)
def test_the_issue_shows_the_command_that_ran(entrypoint, ran, shown):
    manifest = {
        "topology": {},
        "gpus": [],
        "device": "cpu",
        "mode": "eager",
        "model": {"name": "org/m", "folder": "/hub/m"},
        "scenario": {"entrypoint": "serve", "env": {}, "container": {"entrypoint": entrypoint}},
        "nodes": [{"command": f"{ran} --seed 0 --port 8000 --enforce-eager".split()}],
    }
    attempt = Attempt("case", manifest, Verdict(outcome=Outcome.FAILED, checks={}))
    assert bug_in(attempt, "boom", "s").command == f"{shown} --seed 0 --enforce-eager"


@pytest.mark.slow
def test_a_commands_exit_codes(bisect, bench, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "kept")
    command = """echo "$PYTHONPATH" >/dev/stderr
    case $VLLM_HARNESS_TARGET in a|b) exit 0;; c) exit 125;; d) exit 127;; esac
    test -e once || { touch once; kill -9 $$; }; exit 1"""
    found = bisect("--run", command, *PLAIN, "--confidence", "0.8")
    assert (found.last_good, found.first_bad, found.candidates) == ("b", None, ["c", "d"])
    assert "Not counted: f error" in found.progress
    assert "exit code 127 (the shell did not find it)\n\nkept" in found.markdown
    assert "> This may be another bug than the one at the bad end" in found.markdown


@pytest.mark.slow
def test_a_commands_other_failure_is_untestable_with_error(bisect):
    command = "case $VLLM_HARNESS_TARGET in a) ;; b) exit 1;; c) printf needle; exit 1;; esac"
    arguments = ("--no-install", "--versions", "a,b,c", "--confidence", "0.7")
    assert bisect("--run", command, *arguments, "--error", "needle").candidates == ["b", "c"]


@pytest.mark.slow
def test_labels_output_and_secrets_stay_text(bisect, bench, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "a-long-secret")
    label = "$(touch made) `x`\\|<img src=x>\x1b[2J/../.."
    command = r"""printf '```\n<script>%s\n' $MY_TOKEN; test "$VLLM_HARNESS_TARGET" = a"""
    found = bisect("--run", command, "--no-install", "--versions", f"a,{label}", "--confidence=.7")
    assert found.first_bad == label
    html = MarkdownIt().enable("table").render(found.markdown)
    assert not any(text in html for text in ("<img", "<script", "\x1b"))
    assert "\x1b" not in found.progress
    files = [file for file in bench.folder.rglob("*") if file.is_file()]
    assert all(file.is_relative_to(Path(found.journal).parent) for file in files)
    assert not any(b"a-long-secret" in file.read_bytes() for file in files)


@pytest.mark.parametrize("text", ["a|b", "`", "a``b` <i>", "\\|<i>", "x\n\n# y"])
def test_a_table_cell_stays_one_cell_of_code(text):
    rendered = MarkdownIt().enable("table").render(markdown.table("h", [[markdown.code(text)]]))
    assert (rendered.count("<td><code>"), rendered.count("</code></td>")) == (1, 1)


@pytest.mark.parametrize(
    ("decide", "outcome", "code", "words"),
    [
        (from_d, "found", 0, "The first bad version is `d`"),
        (lambda _: False, "not-reproduced", 1, "`f` passed 29 runs"),
        (lambda _: True, "good-end-fails", 1, "The good end, `a`, fails too"),
        (lambda name: name == "a", "good-end-fails", 1, "Are the ends swapped?"),
        (lambda _: "untestable", "bad-end-untestable", 3, "The bad end, `f`, cannot be tested"),
        (lambda _: "error", "error", 3, "count as no evidence"),
        (lambda name: name == "f" or "error", "error", 3, "count as no evidence"),
        (lambda name: "error" if name == "c" else from_d(name), "error", 3, "on `c`"),
        (lambda name: "error" if name == "a" else from_d(name), "found", 0, "is `d`"),
    ],
)
def test_outcomes(scripted, decide, outcome, code, words):
    found = scripted(decide, *LABELS)
    assert (found.outcome, found.code, words in found.markdown) == (outcome, code, True)
    assert (found.first_bad is None) == bool(code)


@pytest.mark.slow
def test_a_mended_machine_goes_on_and_a_finished_search_runs_nothing(scripted):
    broken = scripted(lambda name: name == "f" or "error", *LABELS)
    assert (broken.runs, len(broken.tried)) == (1, 7)
    resumed = scripted(from_d, *LABELS)
    assert (resumed.first_bad, resumed.runs) == ("d", 1 + len(resumed.tried))
    again = scripted(from_d, *LABELS)
    assert (again.tried, "> Nothing was run now" in again.markdown) == ([], True)
    assert len(scripted(from_d, *LABELS, "--fresh").tried) == resumed.runs
    assert len(list(Path(resumed.journal).parent.glob("journal*.jsonl"))) == 2


def test_a_bad_end_that_was_untestable_is_tried_again(scripted):
    assert scripted(lambda _: "untestable", *LABELS).code == 3
    assert scripted(from_d, *LABELS).first_bad == "d"


def test_budgets(scripted):
    found = scripted(from_d, *LABELS, "--max-runs", "3")
    assert (found.outcome, found.runs, found.code) == ("out-of-budget", 3, 1)
    assert "d" in found.candidates
    assert "that it lies between these" in found.markdown
    assert scripted(from_d, *LABELS, "--max-time", "0.001ms").tried == []


@pytest.mark.slow
def test_a_changed_script_scenario_or_variable_is_another_search(bisect, bench, monkeypatch):
    def journal(*arguments):
        return bisect(*arguments, "--versions", "0.1,0.2", "--max-time", "0.001ms").journal

    journals = []
    for number in (1, 1, 2):
        (bench.folder / "try").write_text(f"#!/bin/sh\nexit {number}")
        (bench.folder / "state").write_text(str(len(journals)))
        bench.scenario(seed=number, description=str(len(journals)))
        journals.append((journal("--run", "sh ./try state"), journal("case")))
    assert journals[0] == journals[1]
    assert not {*journals[1]} & {*journals[2]}
    monkeypatch.setenv("HF_TOKEN", "a-new-token")
    assert journal("case") == journals[2][1]
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    assert journal("case") != journals[2][1]


def test_a_torn_journal_resumes_and_a_damaged_one_is_named(scripted):
    file = Path(scripted(from_d, *LABELS, "--max-runs", "3").journal)
    whole = file.read_text()
    file.write_text(whole + '{"kind": "tri')
    resumed = scripted(from_d, *LABELS)
    assert (resumed.first_bad, resumed.runs) == ("d", 3 + len(resumed.tried))
    assert all(map(json.loads, file.read_text().splitlines()))
    for content, words in (
        (whole.replace('"clean"', '"fine"', 1), "journal.jsonl:3: this line is damaged"),
        (whole.replace('"format": 1', '"format": 2'), "newer vllm-harness"),
    ):
        file.write_text(content)
        refused = scripted(from_d, *LABELS)
        assert (refused.code, words in refused.progress, file.read_text()) == (2, True, content)


@pytest.mark.slow
def test_a_journal_of_format_1_opens(scripted):
    file = Path(scripted(from_d, *LABELS).journal)
    file.write_bytes((REPOSITORY / "fixtures/stored/journal-format-1.jsonl").read_bytes())
    found = scripted(lambda name: name != "community-cpu:0.19.1", *LABELS)
    assert (found.first_bad, found.runs) == ("community-cpu:0.20.0", 7 + len(found.tried))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.slow
def test_after_a_kill_nothing_is_left_and_no_run_is_repeated(bisect, bench, number):
    command = f"""echo >>runs; test $VLLM_HARNESS_TARGET = c && test ! -e began && touch began &&
    DOUBLE_ID={bench.id} setsid sleep 600; test $VLLM_HARNESS_TARGET \\< d"""
    arguments = ("--run", command, *PLAIN, "--confidence", "0.7")
    with subprocess.Popen([COMMAND, "bisect", "--device", "cpu", *arguments]) as first:
        wait_until(bench.processes)
        assert "running already" in bisect(*arguments).progress
        first.send_signal(number)
    wait_until(lambda: not bench.processes())
    found = bisect(*arguments)
    assert found.first_bad == "d"
    assert len((bench.folder / "runs").read_text()) == found.runs + 1


@pytest.mark.slow
def test_a_terminal_gets_the_estimate_and_then_a_live_table(bench):
    reader, terminal = pty.openpty()
    arguments = ("--run", "test $VLLM_HARNESS_TARGET = a", *PLAIN, "--max-runs", "2")
    env, shown = os.environ | {"TERM": "xterm", "CI": ""}, b""
    with subprocess.Popen([COMMAND, "bisect", *arguments], stderr=terminal, env=env):
        os.close(terminal)
        with suppress(OSError):
            while data := os.read(reader, 1 << 16):
                shown += data
    os.close(reader)
    assert shown.index(b"Estimate: ") < shown.index(b"running") < shown.index(b"Run 1: f")
    assert b"\x1b[2K" in shown
