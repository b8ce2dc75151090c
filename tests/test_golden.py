"""What the command prints and writes for stored inputs, against the files in fixtures/golden/.

After a deliberate change, run this file with WRITE_GOLDEN=1, and read the diff.
"""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from fixtures.stored import unpack
from harness.cli.main import main
from tests.support import REPOSITORY

GOLDEN = REPOSITORY / "fixtures/golden"
COMMANDS = "init run list validate diagnose doctor clean bisect import shrink explore bundle"
COMMANDS += " report compare nightly resolve"
CASES = ["restart", "exception", "segfault", "hang", "leak", "known", "skipped"]
LOGS = {
    "passed": ["cpu-0.32.0-tp2.log"],
    "exception": ["cpu-0.32.0-dp2-ep.log"],
    "killed": ["cpu-0.32.0-tp2-kill1.log"],
    "frozen": ["cpu-0.32.0-tp2-stop1.log"],
    "no-weights": ["cpu-0.32.0-tp2-no-weights.log"],
    "illegal-access": [f"gpu-0.26.0-tp2-eager-ima1.node{node}.log" for node in (0, 1)],
    "cuda-recording": ["sim-0.36.0-dp2-ep-graph"],
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = unpack(tmp_path_factory.mktemp("project"))
    shutil.copytree(REPOSITORY / "fixtures/recordings", folder / "logs")
    for run in folder.glob("results/2*"):
        (folder / json.loads((run / "index.json").read_text())["night"]).symlink_to(run)
    return folder


@pytest.fixture
def transcript(bench, project, monkeypatch, capsys):
    """Runs a command in the stored project, and gives all that its user sees."""
    monkeypatch.chdir(project)
    monkeypatch.setenv("COLUMNS", "1000")  # each Python wraps help in its own way
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*words):
        try:
            code = main(words)
        except SystemExit as end:
            code = end.code
        out, err = capsys.readouterr()
        errors = "".join(f"[stderr] {line}\n" for line in err.splitlines())
        return f"$ vllm-harness {shlex.join(words)}\n{out}{errors}[exit {code}]\n\n"

    return run


@pytest.fixture
def golden(project):
    def compare(name, *texts):
        text = "".join(texts).replace(str(project), "/project").rstrip() + "\n"
        if os.environ.get("WRITE_GOLDEN"):
            GOLDEN.mkdir(exist_ok=True)
            (GOLDEN / name).write_text(text)
        assert text == (GOLDEN / name).read_text()

    return compare


def without_columns(text):
    """Python's versions differ in the column at which an option's help starts."""
    return re.sub(r"(?<=\S) {2,}|\n {8,}", "  ", text)


def test_the_commands_help(transcript, golden):
    pages = [transcript("--help"), *(transcript(name, "--help") for name in COMMANDS.split())]
    assert re.findall(r"(?m)^    (\w+)", pages[0]) == COMMANDS.split()
    golden("help.txt", *map(without_columns, pages))


def test_pytests_help(bench, golden, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "1000")
    assert pytest.main(["--help"]) == 0
    group = re.search(r"(?s)vLLM regression scenarios:\n.*?\n\n", capsys.readouterr().out)
    golden("help-pytest.txt", without_columns(group[0]))


@pytest.mark.parametrize("case", CASES)
def test_a_recordings_verdict(transcript, golden, case):
    words = ("diagnose", f"second/{case}")
    golden(f"recording-{case}.txt", transcript(*words), transcript(*words, "--json"))


@pytest.mark.parametrize("name", LOGS)
def test_a_logs_diagnosis(transcript, golden, name):
    words = ("diagnose", *(f"logs/{file}" for file in LOGS[name]))
    golden(f"log-{name}.txt", transcript(*words), transcript(*words, "--json"))


def test_a_nights_report(transcript, golden):
    text = transcript("report", "--out", "out")
    assert Path("out/summary.md").read_text() in text
    golden("report.txt", text, transcript("report", "--out", "out", "--json"))
    golden("report-junit.xml", Path("out/junit.xml").read_text().replace("><", ">\n<"))
    golden("report-page.txt", text_of(Path("out/report.html").read_text()))


def text_of(page):
    """Gives the page's words and links, without its style, scripts, drawings and embedded logs."""
    page = re.sub(r"(?s)<(style|script|svg)\b.*?</\1>", r"[\1]", page)
    page = re.sub(r"</(?:p|h\d|li|tr|div|summary|title|dd)>", "\n", page)
    page = re.sub(r'<a [^>]*href="([^"]*)"[^>]*>', r"[\1] ", page)
    lines = (" ".join(line.split()) for line in re.sub(r"<[^>]*>", " ", page).splitlines())
    return "\n".join(filter(None, lines))


def test_a_comparison_of_two_runs(transcript, golden):
    words = ("compare", "first", "second")
    golden("compare.txt", transcript(*words), transcript(*words, "--json"))


def test_list_and_validate(transcript, golden):
    Path("wrong.yaml").write_text("model: tiny-moe\nparalel: {dp: 2}\n")
    golden(
        "scenarios.txt",
        transcript("list", "scenarios"),
        transcript("list", "known", "--json"),
        transcript("validate", "scenarios"),
        transcript("validate", "wrong.yaml"),
    )
