"""vllm-harness diagnose, as a command."""

import gzip
import json
import os
import subprocess
import sys

import pytest

from fixtures import logs
from tests.support import COMMAND, as_bytes, diagnose, recorded


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments, given=b"", **keywords):
    command = [COMMAND, "diagnose", *map(str, arguments)]
    done = subprocess.run(command, input=as_bytes(given), capture_output=True, **keywords)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_the_report():
    code, report, _ = run("-", given=logs.crashed())
    assert code == 1
    assert report.startswith("FAILED: illegal-memory-access on rank 1 (TP1) while serving: ")
    assert f"    19 | {logs.ACCESS}\n" in report
    assert "knock-on: EngineDeadError" in report
    assert "next:     " in report


@pytest.mark.parametrize(
    ("log", "code", "outcome"),
    [(logs.started(), 0, "passed"), (logs.crashed(), 1, "failed"), ([], 3, "unknown")],
)
def test_exit_codes_and_json(tmp_path, log, code, outcome):
    (tmp_path / "a b.log.gz").write_bytes(gzip.compress(as_bytes(log)))
    done = run("--json", "a b.log.gz")
    assert (done[0], json.loads(done[1])["outcome"], done[2]) == (code, outcome, "")


def test_a_damaged_archive_is_read_as_far_as_it_goes_and_never_passes():
    filler = [f"{n * 7919 % 10007}" for n in range(5000)]
    healthy, broken = (
        diagnose(gzip.compress(as_bytes([*log, *filler]))[:-2000])
        for log in (logs.started(), logs.crashed())
    )
    assert (healthy.outcome, broken.outcome) == ("unknown", "failed")
    assert "damaged" in healthy.reason
    assert "damaged" in broken.reason


@pytest.mark.parametrize("json_flag", [[], ["--json"]])
def test_no_escape_reaches_the_terminal(json_flag):
    error = "KeyError: \x1b[2J\x1b]0;title\x07\x1bc\x9b31m\x08\u202e é"
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    code, report, _ = run("-", *json_flag, given=logs.crashed(error), env=environment)
    assert code == 1
    assert report.replace("\n", "").isprintable()


def test_split_logs_can_be_judged_again(tmp_path):
    for node in (0, 1):
        (tmp_path / f"n{node}").write_bytes(recorded(f"gpu-0.26.0-tp2-eager-ima1.node{node}"))
    whole = json.loads(run("n0", "n1", "--split", "ranks", "--json")[1])["root_cause"]
    assert (whole["file"], whole["process"]) == ("n1", "rank1")
    files = sorted((tmp_path / "ranks").iterdir())
    assert {"rank0.log", "rank1.log", "engine0.log", "api-server0.log"} < {f.name for f in files}
    assert [f.name for f in files if b"illegal memory" in f.read_bytes()] == ["rank1.log"]
    parts = json.loads(run(*files, "--json")[1])["root_cause"]
    assert (parts["signature"], parts["rank"]) == (whole["signature"], 1)


@pytest.mark.slow
def test_a_recording_is_judged_by_todays_rules_and_left_alone(bench):
    folder = bench.run("traceback:1:load").folder
    stored = (folder / "verdict.json").read_text()
    for path in (folder, folder.parent):
        code, output, _ = run(path, "--json")
        assert (code, json.loads(output)) == (1, json.loads(stored))
    message = json.loads(stored)["root_cause"]["message"]
    rule = f"[[rule]]\nname='new'\nkind='host-oom'\nreason='r'\npattern={json.dumps(message)}\n"
    (bench.folder / "new.toml").write_text(f"{rule}examples=[{json.dumps(message)}]")
    assert "host-oom on rank 1" in run(folder, "--rules", "new.toml", "--split", "again")[1]
    assert (folder / "verdict.json").read_text() == stored
    rank_log = (folder / "ranks/rank1.log").read_bytes()
    assert (bench.folder / "again/rank1.log").read_bytes() == rank_log

    alone = json.loads(run(folder / "combined.log", "--json")[1])["root_cause"]
    assert alone["signature"] == json.loads(stored)["root_cause"]["signature"]

    (folder / "events.jsonl").write_text("{\n")
    code, _, error = run(folder)
    assert (code, "damaged recording" in error) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.log"], "cannot read missing.log: No such file"),
        (["full"], "no recording"),
        (["full/a.zip"], "packed with zip"),
        (["-", "--split", "full"], "no empty folder"),
        (["-", "--rules", "none.toml"], "none.toml: cannot read the rules"),
    ],
)
def test_bad_usage(tmp_path, arguments, message):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/a.zip").write_bytes(b"PK\x03\x04")
    code, output, error = run(*arguments)
    assert (code, output, message in error) == (2, "", True)


def test_it_imports_nothing_heavy(tmp_path):
    script = "import sys, harness.cli.main as m; m.main(['diagnose', '-']); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], input=b"", capture_output=True)
    loaded = set(done.stdout.decode().split())
    assert "harness.analysis.checks.log_only" in loaded
    assert loaded & {"pydantic", "ruamel", "docker", "aiohttp", "pytest"} == set()
