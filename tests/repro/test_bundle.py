import json
import os
import re
import shutil
import signal
import stat
import subprocess
import zipfile
from pathlib import Path

import pytest

from harness.repro.bundle.packing import GITHUB_LIMIT
from harness.repro.replay import source
from harness.run import manifest
from harness.scenario.cases import Case, load_cases
from harness.scenario.schema import Scenario
from tests.support import REPOSITORY

pytestmark = pytest.mark.usefixtures("_short_waits")
FAULT = "exception:1:load"
STORED = REPOSITORY / "fixtures/stored/bundle-format-1"


def unzipped(ask, attempt, *options):
    packed = ask("bundle", attempt.folder, *options)
    assert packed.code == 0, packed.progress
    shutil.unpack_archive(packed.bundle, folder := Path(packed.bundle).absolute().with_suffix(""))
    return folder


def reproduce(bench, folder, old="", new=""):
    """With the double's Python, which does not have the harness."""
    script = folder / "reproduce.py"
    script.write_text(script.read_text().replace(old, new))
    command = [bench.double / "bin/python", "-I", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd="/")
    assert bench.processes() == []
    return done


@pytest.mark.slow
def test_a_bundle_is_whole_and_redacted_and_reproduces_both_ways(bench, ask, monkeypatch):
    monkeypatch.setattr(manifest.getpass, "getuser", lambda: "jdoe1")
    monkeypatch.setattr(manifest.platform, "node", lambda: "rack7.corp.example")
    attempt = bench.run(FAULT, args={"api-key": "hunter2hunter2"}, seed=7)
    private = ["jdoe1", "rack7", "10.9.8.7", "hf_" + "x9" * 17, "Falcon", "hunter2"]
    for log in attempt.folder.glob("**/*.log"):
        log.write_text(f"{log.read_text()}{' '.join(private[:-1])}\n")
    folder = unzipped(ask, attempt, "--redact", "Falcon")
    files = {str(f.relative_to(folder)): f.read_text() for f in folder.rglob("*") if f.is_file()}
    assert files.keys() >= {"ranks/rank0.log", "ranks/rank1.log", "environment.txt", "issue.md"}
    assert [word for word in private if word in str(files)] == []
    assert re.findall("(?m)^### (.*)", files["issue.md"]) == [
        "Your current environment",
        "🐛 Describe the bug",
    ]
    assert "NotImplementedError" in files["issue.md"]
    assert not re.search(r"(?m)^(from|import) harness", files["reproduce.py"])

    shown = reproduce(bench, folder)
    assert (shown.returncode, "REPRODUCED: python-exception on rank 1" in shown.stdout) == (1, True)
    assert reproduce(bench, folder, FAULT, "").returncode == 0

    refused = ask("run", "case.zip")
    assert (refused.code, f"sets DOUBLE_FAULTS={FAULT}" in refused.progress) == (2, True)
    assert list(bench.folder.glob("results/replay/2*")) == []
    again = ask("run", "case.zip", "--trust")
    assert (again.code, again.replay["shown"], again.replay["differences"]) == (1, 1, [])
    assert json.loads(next(Path(again.results).glob("*/manifest.json")).read_text())["seed"] == 7
    assert "exists already" in ask("bundle", attempt.folder).progress


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "keys"),
    [
        ("exception:1:startup", {}),
        ("exception:1:shutdown", {}),
        ("segfault:1:load", {"parallel": {"tp": 2}}),
        (FAULT, {"nodes": 2}),
        (FAULT, {"entrypoint": "offline"}),
        (FAULT, {"load": {"pattern": "soak", "duration": 5}}),
        ("batches exception:0:cancel-in-5", {"load": {"pattern": "disconnect", "requests": 5}}),
        (FAULT, {"load": {"api": "score"}}),
    ],
)
def test_the_script_shows_each_sort_of_failure(bench, ask, fault, keys):
    done = reproduce(bench, unzipped(ask, bench.run(fault, **keys)))
    assert (done.returncode, "REPRODUCED" in done.stdout) == (1, True), done.stdout + done.stderr


@pytest.mark.slow
def test_the_script_tells_another_error_from_the_reported_one(bench, ask):
    done = reproduce(bench, unzipped(ask, bench.run(FAULT)), FAULT, f"other-{FAULT}")
    assert (done.returncode, "REPRODUCED" in done.stdout) == (125, False)


@pytest.mark.slow
def test_a_hang_is_told_from_a_server_that_never_ran(bench, ask):
    attempt = bench.run("hang:1:load", timeouts={"stall": 1, "shutdown": 1})
    folder = unzipped(ask, attempt, "--redact", "CASE")
    assert (folder.name, reproduce(bench, folder).returncode) == ("bundle", 1)
    assert reproduce(bench, folder, "hang:1:load", "exception:1:startup").returncode == 125
    assert reproduce(bench, folder, "{vllm}", "/nowhere").returncode == 125
    (folder / "scenario.yaml").write_text("model: tiny-dense\n")
    assert "scenario: edited" in ask("run", folder, "--trust").progress


@pytest.mark.slow
def test_vllm_hears_sigint_though_it_was_started_from_a_background_job(bench, ask):
    (bench.folder / "scenarios").mkdir()
    (bench.folder / "scenarios/mine.py").write_text(
        "import signal\nif signal.getsignal(2) != signal.SIG_IGN: raise KeyError('heard')\n"
    )
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        attempt = bench.run(script=["mine.py"], load=None, parallel={})
        assert "REPRODUCED" in reproduce(bench, unzipped(ask, attempt)).stdout
    finally:
        signal.signal(signal.SIGINT, handler)
    assert "KeyError: 'heard'" in (attempt.folder / "combined.log").read_text()


@pytest.mark.slow
def test_a_scenarios_own_script_comes_along(bench, ask):
    (bench.folder / "scenarios").mkdir()
    (bench.folder / "scenarios/mine.py").write_text("import sys\nraise KeyError(sys.argv[1])\n")
    attempt = bench.run(script=["mine.py", "gone"], load=None, parallel={})
    folder = unzipped(ask, attempt)
    shutil.rmtree(bench.folder / "scenarios")
    assert "REPRODUCED" in reproduce(bench, folder).stdout
    again = ask("run", folder, "--trust")
    assert (again.replay["shown"], "runs ./files/1/mine.py gone" in again.progress) == (1, True)


@pytest.mark.slow
def test_the_issue_fits_github_and_imports(bench, ask):
    attempt = bench.run(FAULT, env={f"VLLM_PAD_{n}": "```" + "x" * 900 for n in range(100)})
    assert GITHUB_LIMIT / 2 < len((unzipped(ask, attempt) / "issue.md").read_text()) <= GITHUB_LIMIT
    unzipped(ask, bench.run(FAULT), "--out", "small.zip")
    back = ask("import", "small.md")
    assert ("parallel: {dp: 2}" in back.scenario, "NotImplementedError" in back.failure) == (
        True,
        True,
    )


@pytest.mark.slow
def test_ones_own_recording_is_replayed_and_compared(bench, ask, monkeypatch):
    attempt = bench.run(model="org/big", stand_in="tiny-moe")
    assert "only a failure is bundled" in ask("bundle", attempt.folder).progress
    (bench.folder / "scenarios/case.yaml").unlink()
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    again = ask("run", attempt.folder.parent)
    assert (again.code, again.replay["signature"]) == (0, None)
    assert again.replay["differences"] == [
        {"what": "NCCL_P2P_DISABLE", "recorded": None, "here": "1"}
    ]
    copy = shutil.copytree(attempt.folder, bench.folder / "download")
    assert "--trust" in ask("run", copy).progress


@pytest.fixture
def stored(bench):
    folder = shutil.copytree(STORED, bench.folder / "stored")

    def change(**fields):
        old = json.loads((STORED / "manifest.json").read_text())
        target = old["target"] | fields.pop("target", {})
        (folder / "manifest.json").write_text(json.dumps(old | fields | {"target": target}))
        return folder

    return change


@pytest.mark.slow
def test_a_bundle_of_format_1_replays_on_another_vllm_and_says_so(stored, on_double):
    again = on_double("run", stored())
    assert (again.code, again.replay["shown"]) == (0, 0)
    assert "did not show in 1 run" in again.progress
    assert {"what": "vLLM", "recorded": "0.32.0+cpu", "here": "0.32.0"} in again.replay[
        "differences"
    ]


def test_the_recorded_build_and_revision_are_pinned(bench, ask, monkeypatch):
    attempt = bench.run("exception:1:startup")
    file, commit = attempt.folder / "manifest.json", "c" * 40
    keys = json.loads(file.read_text())
    keys["scenario"]["model"]["name"], keys["model"]["revision"] = "org/m", "r" * 40
    keys["target"] |= {"spec": commit, "additions": ["torch==2.8.0"]}
    file.write_text(json.dumps(keys | {"started": "2025-01-02T03:04:05", "strict": True}))
    seen = []
    monkeypatch.setattr(
        "harness.cli.run.run_all",
        lambda session, cases, *_: seen.extend([session._settings, *cases]),
    )
    ask("run", attempt.folder)
    settings, case = seen
    assert (settings.vllm, settings.additions, settings.strict) == (commit, ["torch==2.8.0"], True)
    assert (str(settings.dependencies_as_of), case.scenario.model.revision) == (
        "2025-01-02",
        "r" * 40,
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "it runs community-cpu:0.32.0"),
        (
            {"target": {"spec": "0.32.0", "additions": ["x @ https://e.example/x.whl"]}},
            "installs x",
        ),
        ({"target": {"spec": "nightly"}}, "does not lead to it any more"),
        ({"target": {"spec": "python:/nowhere"}}, "which is not here"),
        ({"format": 2}, "newer vllm-harness"),
        ({"topology": 3}, "damaged or incomplete"),
    ],
)
def test_what_is_not_replayed(stored, ask, fields, cause):
    refused = ask("run", stored(**fields))
    assert (refused.code, cause in refused.progress) == (2, True), refused.progress


def test_a_redacted_value_has_to_be_filled_in(stored, on_double):
    (stored() / "scenario.yaml").write_text("model: '[user-1]/model'\n")
    assert "put your own value" in on_double("run", stored()).progress


@pytest.mark.parametrize(
    "keys",
    [
        {"script": "a.py"},
        {"env": {"LD_PRELOAD": "x.so"}},
        {"args": {"trust_remote_code": True}},
        {"args": {"tr": True}},
        {"args": {"worker-cls": "x"}},
        {"args": {"kv-transfer-config": {"any": "os.system"}}},
        {"args": {"api-key": "${HOME}"}},
        {"load": {"pattern": "command", "command": ["rm"]}},
        {"load": {"pattern": "replay", "file": "/etc/passwd"}},
        {"container": {"entrypoint": ["sh"]}},
        {"mounts": ["/etc"]},
        {"outputs": {"reference": "image:theirs"}},
    ],
)
def test_all_that_can_run_code_is_a_hazard(keys):
    assert len([*source.risks_of_case(Case("x", Path("x"), Scenario(model="a/b", **keys)))]) == 1


def test_a_plain_case_has_no_hazard():
    assert [*source.risks_of_case(load_cases(REPOSITORY / "scenarios/dp2_ep.yaml")[0])] == []


@pytest.mark.parametrize(
    ("name", "mode", "cause"),
    [
        ("../outside", stat.S_IFREG, "leads out of its folder"),
        ("/outside", stat.S_IFREG, "leads out of its folder"),
        ("link", stat.S_IFLNK, "is a link"),
        ("bundle.json/below", stat.S_IFREG, "damaged bundle"),
        ("large" * 9, stat.S_IFREG, "which no bundle does"),
    ],
)
def test_a_hostile_zip_leaves_nothing(bench, ask, monkeypatch, name, mode, cause):
    monkeypatch.setattr(source, "_MOST_BYTES", 40)
    with zipfile.ZipFile("bad.zip", "w") as packed:
        packed.writestr("bundle.json", "{}")
        member = zipfile.ZipInfo(name)
        member.external_attr = mode << 16
        packed.writestr(member, name)
    refused = ask("run", "bad.zip", "--trust")
    assert (refused.code, cause in refused.progress) == (2, True)
    assert [name for _, _, names in os.walk(bench.folder) for name in names] == ["bad.zip"]


def test_a_file_that_is_no_bundle(ask):
    assert "does not exist" in ask("run", "none.zip").progress
    Path("text.zip").write_text("hello")
    assert "damaged bundle" in ask("run", "text.zip").progress
