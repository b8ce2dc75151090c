"""`vllm-harness nightly` and ci/nightly, as a team's job calls them."""

import itertools
import json
import subprocess
import tarfile
from pathlib import Path

import pytest

from fixtures.bundles import publish_wheel
from fixtures.webhook import TOKEN
from harness.cli import common
from harness.cli.main import _parser, main
from harness.cli.nightly import _of_the_report
from harness.nightly.notifying import VARIABLE
from tests.support import REPOSITORY, wait_until

pytest_plugins = ["fixtures.webhook"]
OUT = Path("nightly-report")


@pytest.fixture(autouse=True)
def _no_engine(bench, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{bench.folder}/no-engine")


def night(bench, *arguments):
    command = [REPOSITORY / "ci/nightly", "--device", "cpu", "--vllm", f"python:{bench.double}"]
    return subprocess.Popen([*command, *arguments])


@pytest.mark.slow
def test_a_green_night_and_then_one_that_cannot_start_leaves_no_green_page(bench):
    bench.scenario(tags=["nightly"])
    bench.scenario("exception:1:load", name="untagged")
    assert night(bench).wait() == 0
    with tarfile.open(OUT / "recordings.tar.gz") as archive:
        assert any(name.endswith("/case/ranks/rank1.log") for name in archive.getnames())
    assert (OUT / "report.html").exists()
    assert night(bench, "--tag", "nighty").wait() == 2
    assert "Red: nothing ran" in (OUT / "report.html").read_text()
    assert "could not start: no case has the tag 'nighty'" in (OUT / "summary.md").read_text()
    assert not (OUT / "recordings.tar.gz").exists()


@pytest.mark.slow
def test_a_rerun_that_cannot_start_does_not_show_the_first_tries_green(bench, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    bench.scenario()
    assert night(bench, "--night=n").wait() == 0
    monkeypatch.setattr("harness.cli.run.run", full_disk)
    assert main(bench.command("nightly", "--night=n")[1:]) == 3
    summary = (OUT / "summary.md").read_text()
    assert summary.startswith("## Red: nothing ran")
    assert "No space left on device" in summary


@pytest.mark.slow
def test_a_wrong_budget_is_refused_before_anything_runs(bench, monkeypatch):
    bench.scenario(tags=["nightly"])
    monkeypatch.setenv("NIGHTLY_BISECT", "soon")
    assert (night(bench).wait(), Path("results").exists()) == (2, False)


@pytest.mark.slow
def test_the_servers_go_when_the_job_is_killed(bench):
    bench.scenario("hang:0:load", tags=["nightly"], timeouts={"stall": 600})
    with night(bench) as job:
        bench.wait_for_event("ready")
        job.kill()
    wait_until(lambda: not bench.processes())
    wait_until(lambda: list(Path("results").glob("*/case/verdict.json")))


@pytest.mark.slow
def test_a_cancelled_night_is_reported_and_is_not_green(bench):
    bench.scenario("hang:0:load", tags=["nightly"])
    with night(bench) as job:
        bench.wait_for_event("ready")
        job.terminate()
    assert job.returncode != 0
    summary = (OUT / "summary.md").read_text()
    assert "stopped by SIGTERM" in summary
    assert "1 case could not finish before the run was stopped" in summary
    assert "error of the machine" not in summary
    assert bench.processes() == []


@pytest.mark.slow
@pytest.mark.usefixtures("_short_waits")
def test_three_nights_in_a_new_project_send_one_message(bench, webhook, monkeypatch, capfd):
    def tonight(faults):
        monkeypatch.setenv("DOUBLE_FAULTS", faults)
        monkeypatch.setenv(VARIABLE, webhook.url)
        capfd.readouterr()
        night = f"--night=n{next(numbers)}"
        code = main(bench.command("nightly", "--json", "--retries=0", night)[1:])
        out, err = capfd.readouterr()
        assert TOKEN not in out + err
        (case,) = json.loads(out)["cases"]
        return code, case["case"], case["state"], webhook.changes()

    numbers = itertools.count()
    assert main(["init"]) == 0
    assert tonight("") == (0, "my_model[eager]", "passed", [])
    *state, (change,) = tonight("exception:0:load")
    assert state == [1, "my_model[eager]", "new-failure"]
    assert change.startswith("New failure: `my_model[eager]`: `python-exception on rank 0")
    assert tonight("exception:0:load") == (1, "my_model[eager]", "still-failing", [])
    assert "still failing" in (OUT / "report.html").read_text()
    files = [file for file in Path().rglob("*") if file.is_file()]
    assert [file for file in files if TOKEN.encode() in file.read_bytes()] == []

    Path("scenarios/my_model.yaml").write_text("modle: a/b\n")
    monkeypatch.setenv(VARIABLE, webhook.url)
    assert main(bench.command("nightly")[1:]) == 2
    nothing, cause = webhook.changes()
    assert nothing == "Incomplete: `Nothing ran: there is no run`"
    assert "could not start: scenarios/my_model.yaml:1: 'model' is missing" in cause


@pytest.mark.slow
def test_a_night_of_skips_is_red_and_goes_where_the_variables_say(bench, monkeypatch):
    bench.scenario(mode="graph")
    for name, value in {"RESULTS": "kept", "OUT": "unused", "ID": "n7", "BISECT": ""}.items():
        monkeypatch.setenv(f"NIGHTLY_{name}", value)
    monkeypatch.setenv("NIGHTLY_REPO", "not/needed/without/bisecting")
    assert night(bench, "--out", "page").wait() == 3
    assert Path("page/summary.md").read_text().startswith("## Red: nothing ran")
    assert json.loads(next(Path("kept").glob("*/index.json")).read_text())["night"] == "n7"


def test_a_dry_run_shows_the_nights_cases_and_writes_and_sends_nothing(
    bench, site, webhook, ask, monkeypatch
):
    for index in ("pypi", "wheels/0.31.0/cpu"):
        publish_wheel(site / index, "vllm", "0.31.0")
    bench.scenario(tags=["nightly"])
    bench.scenario(name="untagged")
    OUT.mkdir()
    (OUT / "report.html").write_text("last night's")
    monkeypatch.setenv(VARIABLE, webhook.url)
    found = ask("nightly", "--dry-run", "--device=cpu", "--vllm=latest", "--runtime=local")
    (case,) = found.cases
    assert (found.code, case["case"], case["launches"][0]["version"]) == (0, "case", "0.31.0")
    assert [file.read_text() for file in OUT.iterdir()] == ["last night's"]
    assert (Path("results").exists(), webhook.received) == (False, [])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--bisect soon", "--bisect"),
        ("--repo nowhere", "nowhere"),
        ("--max-slowdown 20", "--max-slowdown: "),
        ("--night a/b", "only letters"),
        ("--shard 1/2", "--shard needs --night"),
        ("--vllm 0.20.0 --vllm 0.21.0", "given twice"),
        ("--out /proc/report", "cannot be written"),
    ],
)
def test_a_mistake_is_told_before_anything_runs(bench, capsys, arguments, cause):
    bench.scenario()
    assert main(["nightly", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err
    assert not Path("results").exists()


def test_the_runs_deadline_and_retries_do_not_reach_the_search():
    options = _parser().parse_args(["nightly", "--deadline=1m", "--retries=2", "--bisect=1h"])
    own = _of_the_report(options, may_search=True)
    assert (common.settings(own).deadline, common.settings(own).retries) == (None, 0)
    assert (own.bisect, _of_the_report(options, may_search=False).bisect) == ("1h", None)


def test_a_night_has_all_of_the_options_that_a_report_reads():
    of_report, of_night = (vars(_parser().parse_args([name])) for name in ("report", "nightly"))
    assert of_report.keys() - of_night.keys() == {"runs", "night_id"}
