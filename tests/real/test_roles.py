"""Prefill and decode over real NIXL, and external load balancing, with real vLLM on the CPU."""

import json
import os
import signal
import subprocess

import pytest

from tests.support import ALL_PASSED, COMMAND, events, wait_until

pytestmark = pytest.mark.real_vllm
ON_THE_CPU = ("--device=cpu", "--runtime=local")
VLLM = ("--vllm=community-cpu:0.32.0", *ON_THE_CPU)
NO_COMPILER = {"TORCH_COMPILE_DISABLE": 1}  # it takes a minute for each server's sampler


def pair(folder, decode=None, **keys):
    keys = {
        "model": {"name": "distilbert/distilgpt2", "dtype": "float32"},
        "roles": {"prefill": {}, "decode": decode or {}},
        "env": NO_COMPILER,
    } | keys
    (folder / "pair.yaml").write_text(json.dumps(keys))
    return "pair.yaml"


def verdict_of(real, *words):
    (attempt,) = real("run", *words)["attempts"]
    print(json.dumps(attempt["verdict"], indent=1))
    return attempt["verdict"]


def assert_transfers_and_matches(verdict):
    assert (verdict["outcome"], verdict["checks"]) == ("passed", ALL_PASSED)
    assert verdict["outputs"]["tokens"] > 0
    assert verdict["outputs"]["largest_difference"] < 0.01
    assert verdict["transfers"][0]["transferred"] > 1000


def test_the_catalogues_pair_transfers_and_answers_as_one_server_does(real):
    assert_transfers_and_matches(verdict_of(real, "prefill_decode[no_router]", *VLLM))


@pytest.mark.parametrize(
    "keys", [{"router": "vllm-router"}, {"decode": {"parallel": {"tp": 2}}}], ids=["router", "tp2"]
)
def test_so_does_one_with(real, tmp_path, keys):
    outputs = {"reference": "one_server", "under_load": "off", "tokens": 16}
    assert_transfers_and_matches(verdict_of(real, pair(tmp_path, outputs=outputs, **keys), *VLLM))


def test_without_the_transfer_only_its_proof_fails(real, tmp_path):
    decode = {"args": {"kv-transfer-config": False}}
    lease = {"kv-transfer-config": {"kv_connector_extra_config": {"kv_lease_duration": 6}}}
    outputs = {"under_load": "off", "tokens": 16}
    verdict = verdict_of(real, pair(tmp_path, decode, args=lease, outputs=outputs), *VLLM)
    assert "a decoder computes prompts itself" in verdict["root_cause"]["message"]
    assert {failure["kind"] for failure in verdict["other_failures"]} <= {"kv-transfer"}
    assert verdict["outputs"]["tokens"] == 8 * 16


def test_a_prefiller_that_is_killed_from_outside_is_the_root_cause(tmp_path):
    load = {"pattern": "poisson", "rate": 2, "requests": 240}
    command = [COMMAND, "run", pair(tmp_path, load=load), *VLLM, "--json"]

    def folder_under_load():
        files = tmp_path.glob("results/*/*/events.jsonl")
        return next((f.parent for f in files if '"stage": "load"' in f.read_text()), None)

    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as harness:
        processes = events(wait_until(folder_under_load, 600), "process")
        of_prefiller = (p for p in processes if p["node"] == 0)
        os.kill(next(p["pid"] for p in of_prefiller if "::Worker" in p["title"]), signal.SIGKILL)
        (attempt,) = json.load(harness.stdout)["attempts"]
    cause = attempt["verdict"]["root_cause"]
    named = [cause[key] for key in ("kind", "role", "replica", "rank")]
    assert (named, attempt["verdict"]["other_failures"]) == (["process-died", "prefill", 0, 0], [])


@pytest.mark.parametrize(
    "fault",
    [{"kill": "prefill", "restart": True}, {"freeze": "prefill"}],
    ids=["restart", "freeze"],
)
def test_the_other_server_goes_on_after_a_fault(real, tmp_path, fault):
    verdict = verdict_of(real, pair(tmp_path, fault=fault, timeouts={"stall": 40}), *VLLM)
    assert verdict["outcome"] == "passed"
    assert bool(verdict["ending"]["recovery_seconds"]) == ("restart" in fault)


def test_vllm_router_takes_a_restarted_decoder_back_and_its_answers_are_as_before(real, tmp_path):
    keys = {"router": "vllm-router", "outputs": {"under_load": "off", "tokens": 8}}
    verdict = verdict_of(
        real, pair(tmp_path, fault={"kill": "decode", "restart": True}, **keys), *VLLM
    )
    assert verdict["outcome"] == "passed"
    assert verdict["ending"]["recovery_seconds"] > 0


def test_external_load_balancing(real, tmp_path):
    """Later releases cannot run an MoE with DP on the CPU, and take no other model for this."""
    verdict = verdict_of(
        real, "load_balancing[external]", "--vllm=community-cpu:0.19.1", *ON_THE_CPU
    )
    assert verdict["checks"] == ALL_PASSED
