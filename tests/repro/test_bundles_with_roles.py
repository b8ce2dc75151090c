"""Bundling, replaying and importing cases with roles or several API servers."""

import json
import re
import socket

import pytest

from fixtures.roles import faulty, own_router, with_roles
from harness.repro.replay.source import risks_of_case
from harness.scenario.cases import load_cases
from tests.repro.test_bundle import reproduce, unzipped

pytestmark = pytest.mark.usefixtures("_short_waits")
SECRET = "hunter2hunter2"


def test_a_strangers_router_and_the_keys_of_each_role_are_risks(bench):
    prefill, decode = {"env": {"LD_PRELOAD": "x.so"}}, {"args": {"trust-remote-code": True}}
    keys = with_roles(prefill, decode, router=own_router(bench.folder))
    risks = "\n".join(risks_of_case(load_cases(bench.scenario(**keys))[0]))
    for words in ("runs proxy.py --port", "sets LD_PRELOAD=x.so", "passes --trust-remote-code"):
        assert words in risks


@pytest.mark.slow
def test_a_bundle_has_the_router_and_no_secret_and_reproduces_both_ways(bench, ask, monkeypatch):
    fault = "exception:1:load"
    prefill = faulty(fault, tp=2)
    prefill["env"]["MY_TOKEN"] = SECRET
    attempt = bench.run(**with_roles(prefill, "print-env", router=own_router(bench.folder)))
    folder = unzipped(ask, attempt)
    files = [f for top in (folder, attempt.folder) for f in top.rglob("*") if f.is_file()]
    assert [file for file in files if SECRET in file.read_text()] == []
    assert "${PREFILL_MY_TOKEN}" in (folder / "scenario.yaml").read_text()
    issue = (folder / "issue.md").read_text()
    assert re.findall(r"(?m)^# (\w+)$", issue) == ["prefill0", "decode0", "router"]
    assert "prefill (dp=1 tp=2 pp=1 ep=off) + decode" in issue

    (bench.folder / "scenarios/proxy.py").unlink()
    shown = reproduce(bench, folder)
    assert (shown.returncode, "in prefill replica 0 on rank 1" in shown.stdout) == (1, True)
    healthy = reproduce(bench, folder, fault, "")
    assert (healthy.returncode, "router | the router is starting" in healthy.stdout) == (0, True)

    monkeypatch.setenv("PREFILL_MY_TOKEN", SECRET)
    again = ask("run", "case.zip", "--trust")
    assert (again.code, again.replay["shown"], again.replay["differences"]) == (1, 1, [])


@pytest.mark.slow
def test_the_script_takes_both_steps_and_sees_a_decoder_compute(bench, ask, simulate_gpus):
    simulate_gpus(3)
    keys = with_roles(decode=faulty("recomputes", dp=2), mode="eager")
    attempt = bench.run(options={"device": "cuda"}, **keys)
    file = attempt.folder / "manifest.json"
    manifest = json.loads(file.read_text())
    manifest["nodes"][1]["env"]["CUDA_VISIBLE_DEVICES"] = "0,1"  # as in a container
    file.write_text(json.dumps(manifest))
    folder = unzipped(ask, attempt)
    gpus = re.findall(r"(?m)^CUDA_VISIBLE_DEVICES=(\S+)", (folder / "issue.md").read_text())
    assert gpus == ["0", "1,2"]
    assert reproduce(bench, folder).returncode == 1
    healthy = reproduce(bench, folder, "'recomputes'", "''")
    assert (healthy.returncode, "computed 0 tokens of 9" in healthy.stdout) == (0, True)

    command = manifest["nodes"][0]["command"]
    with socket.create_server(("127.0.0.1", int(command[command.index("--port") + 1]))):
        assert reproduce(bench, folder).returncode == 125


@pytest.mark.slow
def test_the_script_reaches_each_engine_by_its_own_port(bench, ask):
    load = {"pattern": "one_rank", "dp_rank": 1, "requests": 2}
    parallel = {"dp": 2, "load_balancing": "external"}
    folder = unzipped(ask, bench.run("exception:1:load", parallel=parallel, load=load))
    assert reproduce(bench, folder).returncode == 1
    assert reproduce(bench, folder, "exception:1:load", "exception:0:load").returncode == 0


@pytest.mark.parametrize(
    ("flags", "balancing", "nodes"),
    [
        ("-dp 4 --data-parallel-rank 1", "external", 1),
        ("-dp 2 --data-parallel-external-lb --data-parallel-size-local 1", "external", 1),
        ("-dp 4 --data-parallel-hybrid-lb --data-parallel-size-local 2", "hybrid", 2),
        ("-dp 4 --data-parallel-start-rank 2 --data-parallel-size-local 2", "hybrid", 2),
        ("-dp 4 --data-parallel-start-rank 2 -dpl 2 --headless", "internal", 2),
        ("-dp 2 --data-parallel-hybrid-lb", "internal", 1),
    ],
)
def test_an_import_keeps_the_load_balancing(bench, ask, flags, balancing, nodes):
    (file := bench.folder / "case.yaml").write_text(f"vllm serve a/b {flags}")
    file.write_text(ask("import", file).scenario)
    scenario = load_cases(file)[0].scenario
    assert (scenario.parallel.load_balancing, scenario.nodes) == (balancing, nodes)
    assert not scenario.args
