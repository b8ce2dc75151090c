"""What each server of a case with roles is given on GPUs."""

import json
from pathlib import Path

import pytest

from harness.core.gpus import Gpu
from harness.core.plan import Allocation, Host
from harness.core.target import Target
from harness.run.roles import plan_roles
from harness.scenario.cases import Case
from harness.scenario.ports import BLOCK, port_blocks
from harness.scenario.schema import Scenario
from harness.targets.models import ReadyModel

GPUS = [Gpu(n, f"GPU-{n}", "H100", 80 << 30, "580", "9.0") for n in range(8)]
ROLES = {"prefill": {"parallel": {"tp": 2}}, "decode": {"parallel": {"dp": 2}, "replicas": 2}}


def plan(version="0.36.0", allocation=None, **keys):
    scenario = Scenario.model_validate({"model": "any", "roles": ROLES} | keys)
    given = {"gpus": GPUS[:6], "cores": [0], "ports": [20000, 20001, 20002]} | (allocation or {})
    target = Target(version, version, "/env/python", "/env/vllm", {})
    model = ReadyModel("any", "/model", False, None, None, ())
    case = Case("pd", Path("/project/pd.yaml"), scenario)
    return plan_roles(case, target, model, Allocation("cuda", served_name="m", **given), {})


def flag(node, name):
    return node.command[node.command.index(f"--{name}") + 1]


def test_each_replica_has_its_own_gpus_and_connector():
    nodes = plan().nodes
    assert [node.env["CUDA_VISIBLE_DEVICES"] for node in nodes] == ["0,1", "2,3", "4,5"]
    assert [json.loads(flag(node, "kv-transfer-config")) for node in nodes] == [
        {"kv_connector": "NixlConnector", "kv_role": role}
        for role in ("kv_producer", "kv_consumer", "kv_consumer")
    ]
    assert not any("UCX_TLS" in node.env for node in nodes)  # it would rule out CUDA IPC


def test_no_two_listeners_share_a_port_and_all_are_leased():
    roles = {"prefill": {}, "decode": {"parallel": {"dp": 16, "load_balancing": "external"}}}
    keys = {"roles": roles, "router": "vllm-router"}
    planned, ports = plan(allocation={"gpus": GPUS * 2 + GPUS[:1]}, **keys), []
    for service in planned.services[:-1]:
        first = int(service.nodes[0].env["VLLM_NIXL_SIDE_CHANNEL_PORT"])
        ports += [one.port for one in service.api_servers] + [service.port + 1, service.port + 2]
        ports += range(first, first + service.server.topology.dp)
    ports += [int(flag(planned.nodes[-1], name)) for name in ("port", "prometheus-port")]
    leased = port_blocks(Scenario.model_validate({"model": "any"} | keys)) * BLOCK
    assert len(set(ports)) == len(ports) == 40
    assert set(ports) <= set(range(20000, 20000 + leased))
    assert planned.nodes[-1].command.count("--decode") == 16


@pytest.mark.parametrize(
    "args",
    [
        {"kv-transfer-config": {"kv_connector_extra_config": {"kv_lease_duration": 6}}},
        {"kv-transfer-config": '{"kv_connector_extra_config": {"kv_lease_duration": 6}}'},
        {"kv-transfer-config.kv_connector_extra_config.kv_lease_duration": 6},
    ],
)
def test_a_given_configuration_is_completed_in_any_spelling(args):
    service = plan(args=args).services[0]
    assert json.loads(flag(service.nodes[0], "kv-transfer-config"))["kv_role"] == "kv_producer"
    assert service.kv_lease == 6


def test_another_connector_gets_no_variables_of_nixl_and_has_no_known_lease():
    service = plan(args={"kv-transfer-config": {"kv_connector": "LMCacheConnectorV1"}}).services[0]
    assert not [name for name in service.nodes[0].env if "NIXL" in name or "UCX" in name]
    assert (service.uses_nixl, service.kv_lease) == (False, None)


def test_a_release_without_heartbeats_gets_a_short_lease_only_for_a_fault():
    assert plan("0.19.1").services[0].kv_lease == 480
    assert plan("0.19.1", fault={"kill": "decode"}).services[0].kv_lease == 30


def test_all_ranks_of_all_servers_divide_a_shared_gpu():
    roles = {"prefill": {}, "decode": {"parallel": {"tp": 2}}}
    nodes = plan(roles=roles, allocation={"gpus": GPUS[:1], "node_per_rank": True}).nodes
    assert [flag(node, "gpu-memory-utilization") for node in nodes] == ["0.267"] * 3


def test_on_a_cluster_each_side_channel_has_its_hosts_address():
    hosts = tuple(Host(f"n{n}", f"10.0.0.{n}", "eth0", [0], "", "", str(n)) for n in range(3))
    nodes = plan(allocation={"hosts": hosts}).nodes
    assert [(node.needs.host, node.env["VLLM_NIXL_SIDE_CHANNEL_HOST"]) for node in nodes] == [
        (host.name, host.address) for host in hosts
    ]
    assert not any("UCX_NET_DEVICES" in node.env for node in nodes)


def test_a_routers_lists_give_words_or_one_text():
    words = ["python", "-m", "proxy", "{port}", "{decode_ports}", "--from={prefill_urls}"]
    assert plan(router=words).nodes[-1].command == [
        *("/env/python", "-m", "proxy", "20096", "20032", "20064"),
        "--from=http://127.0.0.1:20000",
    ]
