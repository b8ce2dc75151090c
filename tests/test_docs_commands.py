"""Every command line in the manual is parsed, and unless it is listed here, also run."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from fixtures.manual import BROKEN, HEALTHY, REPOSITORY, commands, row_labels, shows
from harness.cli.main import _parser, main
from harness.core.target_spec import parse_spec
from tests.support import execute

pytest_plugins = ["fixtures.manual"]

# By a part of the command line.
CANNOT_RUN = {
    "pytest tests": "It is this suite, which would start itself",
    ".ci/run": "It runs this suite too",
    "pip install": "It installs from the package index",
    "-m benchmarks.": "It takes minutes, and wants an idle machine",
    "-m campaign": "It takes half an hour; test_campaign.py runs a slice",
    "-m ci.check_versions": "It needs the package index; .ci/run runs it",
    "-m fuzz.": "It needs atheris, and takes ten minutes",
    "--device cuda": "It needs a GPU; test_nightly.py runs the script on the CPU",
    "--runtime slurm": "It needs a cluster; test_slurm.py starts one",
    "--runtime kubernetes": "It needs a cluster; test_kubernetes.py starts one",
    "--runtime apptainer": "It needs Apptainer, which test_apptainer.py sets up",
    "--repo ": "It needs vLLM's repository, and a build of each commit",
    "--with nvidia-": "It installs from the package index",
    "-m fixtures.simulated_gpus": "It installs vLLM's CUDA wheel; .ci/run runs it",
    " --url ": "It needs a running server; test_running_server.py starts them",
    "--gpu-test": "It needs a GPU; test_preflight.py runs it on the double",
    "--self-test": "It plants its faults in real vLLM's worker",
}
# All others exit with 0. The double of vLLM 0.32.0 has a bug, and so have the logs.
FINDS_A_FAILURE = re.compile(rf" diagnose | run (?!.*--patch).*{BROKEN}| run results/| compare ")
NEEDS_NO_SERVER = re.compile(r"vllm-harness (diagnose|import|list|validate) (?!.*results/)")
NEEDS_RUNS = re.compile(r"results/|vllm-harness report")

COMMANDS = commands()
RUNNABLE = [c for c in COMMANDS if not any(part in c.line for part in CANNOT_RUN)]


def words_of(command):
    """Without what feeds it, and without the wrapper that brings the environment."""
    words = shlex.split(command.line)
    words = words[words.index("|") + 1 :] if "|" in words else words
    return words[words[0] == "ci/env" :]


def test_every_reason_not_to_run_is_still_needed():
    assert [part for part in CANNOT_RUN if not any(part in c.line for c in COMMANDS)] == []


def test_only_what_an_example_leaves_out_may_differ():
    assert shows("a…d\n  …\nz\n", "abcd\nx\ny\nz\n")
    assert not shows("a\n  …\nz\n", "a\nx\ny\n")
    assert not shows("a\n", "a\nb\n")


def test_every_command_parses(pytestconfig):
    parser = _parser()
    for command in COMMANDS:
        program, *words = words_of(command)
        if program in ("vllm-harness", "ci/nightly"):
            options = vars(parser.parse_args(["nightly", *words] if "/" in program else words))
            targets = [*(options.get("vllm") or ()), options.get("good"), options.get("bad")]
            assert all(parse_spec(t) for t in targets if t and not t.startswith("python:"))
        elif program == "pytest":
            assert pytestconfig._parser.parse_known_and_unknown_args(words)[1] == [], command
        elif program in ("python", "uv"):
            module, *words = words[words.index("-m") + 1 :]
            path = REPOSITORY / module.replace(".", "/")
            source = (
                path / "__main__.py" if path.is_dir() else path.with_suffix(".py")
            ).read_text()
            assert [w for w in words if w.startswith("--") and f'"{w}"' not in source] == []
        else:
            assert command not in RUNNABLE, f"{command}: no test knows {program}"
            assert program == "pip" or os.access(REPOSITORY / program, os.X_OK), command


def on_the_double(words, project):
    if "--good" in words:
        # The releases between the ends would come from the package index.
        at = words.index("--good")
        words[at : at + 4] = ["--versions", ",".join(map(project.target, words[at + 1 :: 2][:2]))]
    for at, option in enumerate(words[:-1], 1):
        if option in ("--vllm", "--known-good"):
            words[at] = project.target(words[at])
    return words


def with_runs(words, project):
    """Makes a good run and, but for a report, a bad one, for the folders that the manual names."""
    runs = []
    for version in (HEALTHY, BROKEN)[: 1 + ("report" not in words)]:
        main(["run", "my_model[eager]", "--vllm", project.doubles[version]])
        runs += {file.parent for file in Path("results").glob("*/index.json")} - {*runs}
    folders = {"A": runs[0], "B": runs[-1], "RUN/CASE": runs[-1] / "my_model-eager"}
    return [str(folders.get(word.removeprefix("results/"), word)) for word in words]


@pytest.mark.usefixtures("_short_waits")
@pytest.mark.parametrize(
    "command",
    [
        pytest.param(c, marks=[pytest.mark.slow] * (not NEEDS_NO_SERVER.search(c.line)))
        for c in RUNNABLE
    ],
    ids=str,
)
def test_a_command_does_what_the_manual_says(command, project, bench, capsys, monkeypatch):
    program, *words = on_the_double(words_of(command), project)
    monkeypatch.setattr("harness.analysis.follow._FOR_A_CAUSE", 0)
    if NEEDS_RUNS.search(command.line):
        words = with_runs(words, project)
        capsys.readouterr()
    if program == "pytest":
        done = execute(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *words)
        code, out, err = done.returncode, done.stdout, done.stderr
    else:
        assert program == "vllm-harness"
        with open("server.log") as piped:
            monkeypatch.setattr(sys, "stdin", piped)
            code, (out, err) = main(words), capsys.readouterr()
    assert not bench.processes()
    assert code == bool(FINDS_A_FAILURE.search(command.line)), out + err
    if command.output and NEEDS_NO_SERVER.search(command.line):
        assert shows(command.output, out), out
    else:
        # The manual shows real vLLM, so only the form is the same.
        assert row_labels(command.output) <= row_labels(out + err), out + err
