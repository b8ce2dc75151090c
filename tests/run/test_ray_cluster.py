"""Ray on several nodes: the plan, a private cluster of the double, and the judge."""

import json
import re
import shutil
import subprocess

import pytest

from fixtures.bundles import add_ray, add_torch, make_environment
from harness.core.compat import ray
from harness.core.errors import UsageError
from harness.scenario.cases import load_cases
from tests.support import ALL_PASSED, cause, events, execute

TP2 = {"nodes": 2, "parallel": {"tp": 2}, "args": {"distributed-executor-backend": "ray"}}
DP2 = {"nodes": 2, "parallel": {"dp": 2}, "args": {"data-parallel-backend": "ray"}}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="session")
def with_ray(tmp_path_factory):
    return add_ray(make_environment(tmp_path_factory.mktemp("ray") / "env", "0.32.0"))


@pytest.fixture
def bench(bench, with_ray):
    bench.double = with_ray
    return bench


def planned(bench, *options, **keys):
    done = execute(*bench.command("run", bench.scenario(**keys), "--dry-run", "--json", *options))
    (case,) = json.loads(done.stdout)["cases"]
    return case


def test_a_cluster_passes_with_a_log_for_each_rank_and_ignores_the_shells(bench, monkeypatch):
    for name in ("RAY_ADDRESS", "RAY_REDIS_ADDRESS"):
        monkeypatch.setenv(name, "nowhere")  # with which the double fails
    attempt = bench.run("print-token", **TP2)
    assert attempt.verdict.checks == ALL_PASSED, attempt.verdict.root_cause
    for rank in (0, 1):
        log = (attempt.folder / f"ranks/rank{rank}.log").read_text()
        assert log.count("a line from before the worker has a name") == 1
        assert re.findall(r"world_size=2 rank=(\d)", log) == [str(rank)]
    assert (attempt.folder / "combined.log").read_text().count("the cluster's is [masked]") == 2
    assert not re.search(r"\b[0-9a-f]{64}\b", (attempt.folder / "manifest.json").read_text())
    stops = events(attempt.folder, "ray-stop")
    assert [stop["node"] for stop in stops] == [1, 0]
    (top,) = events(attempt.folder, "spawned")
    (end,) = (e for e in events(attempt.folder, "exit") if e["pid"] == top["pid"])
    assert end["time"] < stops[0]["time"]


@pytest.mark.parametrize(
    ("faults", "keys", "expected", "words"),
    [
        slow("segfault:1:load", DP2, ("native-crash", 1, "serving"), ""),
        ("all-on-the-head", TP2, ("wrong-topology", None, "startup"), "but 2 ran on node 0"),
        slow("sigkill:1:load", TP2, ("process-died", 1, "serving"), "killed by SIGKILL"),
        slow("ray-fails:1", TP2, ("machine", None, None), "node 1: RuntimeError: Failed to start"),
        slow(
            "ray-leaves-agent:1",
            TP2 | {"timeouts": {"shutdown": 3}},
            ("resource-leak", None, "shutdown"),
            "node1-ray-dashboard-agent outlived",
        ),
    ],
)
def test_a_fault_is_named(bench, faults, keys, expected, words):
    attempt = bench.run(faults, **keys)
    assert cause(attempt) == expected
    assert words in attempt.verdict.root_cause.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "options"),
    [
        (TP2 | {"fault": {"kill": 1}}, {}),
        (DP2 | {"shutdown": {"when": "load", "to": "group", "restart": True}}, {}),
        (TP2 | {"nodes": 1}, {"share_gpu": True}),
    ],
)
def test_other_ends_and_layouts_pass(bench, keys, options):
    attempt = bench.run(options=options, **keys)
    assert attempt.verdict.outcome == "passed", attempt.verdict.root_cause
    assert len(events(attempt.folder, "ray-stop")) == 2


@pytest.mark.slow
def test_a_bundles_script_starts_its_own_cluster(bench, tmp_path):
    attempt = bench.run("exception:1:load", **TP2)
    done = execute(bench.command()[0], "bundle", attempt.folder, "--out", tmp_path / "bug.zip")
    assert done.returncode == 0, done.stderr
    shutil.unpack_archive(tmp_path / "bug.zip", tmp_path / "bundle")
    (script,) = tmp_path.glob("bundle/**/reproduce.py")
    again = subprocess.run([bench.double / "bin/python", script], capture_output=True, text=True)
    assert (again.returncode, again.stdout.count(ray.STARTED)) == (1, 2), again.stdout
    assert "REPRODUCED" in again.stdout


@pytest.mark.parametrize(
    ("keys", "flags", "strategy"),
    [
        ({"parallel": {"dp": 4}}, "--data-parallel-size-local 2", None),
        ({"parallel": {"dp": 2, "tp": 4}, "nodes": 4}, "executor-backend ray", "span"),
    ],
)
def test_the_dp_back_end_gets_an_equal_share_on_each_node(bench, keys, flags, strategy):
    head, *others = planned(bench, **DP2 | keys)["launches"][0]["nodes"]
    assert flags in " ".join(head["command"])
    assert head["env"].get(ray.PACK_STRATEGY) == strategy
    assert [node["command"] for node in others] == [[]] * len(others)
    assert all("--num-gpus 2 " in " ".join(node["ray"]["command"]) for node in (head, *others))
    assert len({node["env"]["VLLM_HOST_IP"] for node in (head, *others)}) == 1 + len(others)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (TP2 | {"env": {"RAY_ADDRESS": "auto"}}, "private Ray cluster, and joins no other"),
        (TP2 | {"env": {"RAY_AUTH_MODE": "disabled"}}, "a fresh token"),
        (TP2 | {"parallel": {"dp": 2}}, "add `data-parallel-backend: ray`"),
        (
            TP2 | {"args": DP2["args"] | {"distributed-executor-backend": "mp"}},
            "cannot spread an engine",
        ),
    ],
)
def test_what_cannot_work_is_refused(bench, keys, reason):
    with pytest.raises(UsageError, match=reason):
        load_cases(bench.scenario(**keys))


@pytest.mark.parametrize(
    ("installed", "reason"),
    [
        ({"version": "2.51.1"}, "Ray 2.51.1 lacks the tokens"),
        ({"runs_on_cpu": False}, "does not run Ray on the CPU"),
    ],
)
def test_a_target_that_cannot_have_a_cluster_is_skipped(bench, tmp_path, installed, reason):
    bench.double = add_ray(make_environment(tmp_path / "env", "0.32.0"), **installed)
    assert reason in bench.run(**TP2).verdict.reason


@pytest.mark.slow
def test_the_all_reduce_runs_on_the_nodes_without_ray(bench, tmp_path, monkeypatch):
    bench.double = add_torch(add_ray(make_environment(tmp_path / "env", "0.32.0")))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nowhere0")
    attempt = bench.run("uses-torch", **TP2)
    assert "GLOO_SOCKET_IFNAME=nowhere0 does not fit" in attempt.verdict.root_cause.message
    launched = [
        len(events(attempt.folder / "preflight", kind)) for kind in ("spawned", "ray-start")
    ]
    assert launched == [2, 0]
