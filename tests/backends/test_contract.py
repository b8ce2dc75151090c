"""What every back end has to do. Each has a fixture `on_NAME` in conftest.py."""

import json
import signal
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.run.session import Session
from harness.scenario.cases import load_cases
from harness.scenario.options import BACKENDS
from tests.support import ALL_PASSED, cause, execute, judge_again, wait_until

pytestmark = pytest.mark.slow

# By fixture, the tests with which it takes turns on its services.
PLACES = {"local": "local", "docker": "docker", "slurm": "slurm", "ssh": "ssh"}
PLACES |= {"apptainer": "apptainer", "slurm_in_apptainer": "slurm"}
PLACES |= {"kubernetes": "kubernetes"}
TWO_NODES = {"name": "contract", "nodes": 2}
ENDLESS = {"pattern": "soak", "duration": 600, "concurrency": 2, "output_tokens": 4}
SECRET = "a-key-of-the-contract"


@pytest.fixture(
    params=[pytest.param(name, marks=pytest.mark.xdist_group(own)) for name, own in PLACES.items()]
)
def place(request, bench):
    place = request.getfixturevalue(f"on_{request.param}")
    place.options = {"runtime": place.runtime, **place.options}
    place.flags = [word for name, value in place.options.items() for word in (f"--{name}", value)]
    yield place
    wait_until(lambda: not (place.left() or bench.processes()))


def supervisor_of(process):
    return next(one for one in process.parents() if "from supervisor" in " ".join(one.cmdline()))


def test_every_back_end_is_under_the_contract():
    assert set(BACKENDS) <= set(PLACES)


def test_two_nodes_pass_with_this_hosts_files_and_a_secret(bench, place, monkeypatch):
    (model := bench.folder / "model").mkdir()
    (model / "config.json").write_text('{"vocab_size": 2048}')
    monkeypatch.setenv("GATEWAY_KEY", SECRET)
    keys = {"model": str(model), "args": {"api-key": "${GATEWAY_KEY}"}}
    attempt = bench.run("", place.options, outputs={"reference": "one_rank"}, **keys | TWO_NODES)

    assert (attempt.verdict.outcome, attempt.verdict.checks) == ("passed", ALL_PASSED)
    assert (attempt.manifest["runtime"], len(attempt.manifest["nodes"])) == (place.runtime, 2)
    assert "nodes: 2 on one machine" in attempt.verdict.stand_ins
    assert judge_again(attempt.folder) == attempt.verdict
    for rank in (0, 1):
        assert f"rank={rank} " in (attempt.folder / f"ranks/rank{rank}.log").read_text()
    assert (attempt.folder / "reference/combined.log").stat().st_size
    files = (file for file in attempt.folder.rglob("*") if file.is_file())
    assert [file for file in files if SECRET.encode() in file.read_bytes()] == []


@pytest.mark.usefixtures("_short_waits")
def test_a_fault_on_the_second_node_is_named_and_can_be_bundled(bench, place, ask):
    attempt = bench.run("illegal-access:1:load", place.options, **TWO_NODES)
    assert attempt.verdict.outcome == "failed"
    assert cause(attempt) == ("illegal-memory-access", 1, "serving")

    assert ask("bundle", attempt.folder).code == 0
    with zipfile.ZipFile(next(bench.folder.rglob("*.zip"))) as bundle:
        script = next(name for name in bundle.namelist() if name.endswith("reproduce.py"))
        assert '"{model}"' in bundle.read(script).decode().replace("'", '"')


def test_a_lost_supervisor_is_an_error(bench, place):
    def kill_one():
        bench.wait_for_event("ready")
        second = next(p for p in bench.processes() if "--headless" in p.cmdline())
        supervisor_of(second).kill()

    (case,) = load_cases(bench.scenario(load=ENDLESS, **TWO_NODES))
    with ThreadPoolExecutor() as pool:
        done = pool.submit(kill_one)
        verdict = Session(bench.settings(**place.options)).run(case).verdict
        done.result()
    assert (verdict.outcome, verdict.root_cause.kind) == ("error", "machine")


def test_nothing_outlives_a_killed_harness(bench, place):
    bench.scenario(load=ENDLESS, **TWO_NODES)
    with subprocess.Popen(bench.command("run", "contract", *place.flags)) as harness:
        try:
            folder = bench.wait_for_event("ready")
            assert bench.processes()
        finally:
            harness.send_signal(signal.SIGKILL)
    wait_until(lambda: not (place.left() or bench.processes()))
    assert json.loads((folder / "verdict.json").read_text())["outcome"] == "error"


def test_a_dry_run_doctor_and_clean_start_no_server(bench, place, ask):
    bench.scenario(**TWO_NODES)
    words = bench.command(*place.flags)[1:]
    (planned,) = ask("run", "contract", "--dry-run", *words).cases
    (launch,) = planned["launches"]
    assert (planned["outcome"], launch["runtime"]) == ("would-run", place.runtime)
    assert ["--headless" in node["command"] for node in launch["nodes"]] == [False, True]
    assert ask("doctor", "--quick", *words).ok
    assert ask("clean", "--runtime", place.runtime).code == 0
    assert not (bench.folder / "results").exists()


@pytest.mark.usefixtures("_short_waits")
def test_xdists_workers_each_get_their_own_verdict(bench, place):
    bench.scenario(name="contract_good", parallel={})
    bench.scenario("exception:0:startup", name="contract_bad", parallel={})
    flags = [word.replace("--", "--vllm-", 1) if word != "--vllm" else word for word in place.flags]
    printed = execute(*bench.pytest_command("-n", "2", "scenarios", *flags)).stdout
    assert "1 failed, 1 passed" in printed
    assert "python-exception" in printed
