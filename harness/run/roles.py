"""The plan of a case with roles: a service for each replica, their connector, and the router."""

import signal
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.backends.agent.supervisor.loopback import LOOPBACK
from harness.core.compat import transfer
from harness.core.compat.versions import Feature, has
from harness.core.plan import Allocation, NodePlan, Plan, Readiness, Service
from harness.core.target import Target
from harness.core.topology import DECODE, PREFILL, ROUTER, Server, Topology
from harness.run import node_checks
from harness.run.load.command import filled_in
from harness.run.planner import make_plan
from harness.run.requirements import can_pin_engine
from harness.scenario.cases import Case
from harness.scenario.ports import ServerPorts, ports_of_servers
from harness.scenario.roles import VLLM_ROUTER, is_transfer_flag, transfer_config_in
from harness.scenario.schema import Replica, Scenario
from harness.scenario.sections import Fault
from harness.targets.models import ReadyModel

_CORES_OF_ITS_OWN = 2  # for each rank; with fewer, all servers share all cores
_HEALTH_CHECKS = "2"  # seconds; by default the router would miss a restart for a minute


def plan_roles(
    case: Case,
    target: Target,
    model: ReadyModel,
    allocation: Allocation,
    host_variables: Mapping[str, str],
) -> Plan:
    """Plans each replica as a case of its own, and joins the plans. It starts nothing."""
    scenario, fault = case.scenario, case.scenario.fault
    services: list[Service] = []
    overrides: list[str] = []
    stand_ins: list[str] = []

    def add(service: Service, role: str, replica: int, topology: Topology, **more: bool) -> None:
        first = sum(len(one.nodes) for one in services)
        server = Server(role, replica, range(first, first + len(service.nodes)), topology, **more)
        nodes = [
            _named(node, f"{case.id} {server.name}", n) for n, node in enumerate(service.nodes)
        ]
        services.append(replace(service, nodes=nodes, server=server))

    victim = None
    shares = _shares(scenario, allocation)
    for replica, ports, own in zip(
        scenario.replicas, ports_of_servers(scenario), shares, strict=True
    ):
        assert replica.role
        is_victim = bool(fault and (fault.role, fault.replica or 0) == replica[:2])
        config = _transfer_config(replica, allocation, ports)
        server = _as_a_case(replica.scenario, config, fault if is_victim else None)
        plan = make_plan(replace(case, scenario=server), target, model, own, host_variables)
        service = _connected(plan.services[0], config, scenario, target, allocation, ports)
        topology = server.topology_with(has_stand_in=bool(model.stands_in_for))
        add(replace(service, mode=plan.mode), replica.role, replica.number, topology)
        victim = services[-1] if is_victim else victim
        overrides += [f"{replica.role}: {note}" for note in plan.overrides]
        stand_ins += plan.stand_ins
    if scenario.router:
        add(_router(case, target, model, allocation, services, plan), ROUTER, 0, Topology())
    if fault and fault.restart and victim and (old := victim.server):
        add(victim, old.role, old.replica, old.topology, is_restarted=True)
    if allocation.is_one_machine:
        stand_ins.append("transfer: within one machine, and through no network card")
    return replace(
        plan,  # a decoder's, since its answers are what clients get
        services=services,
        can_pin_engine=can_pin_engine(scenario.for_clients, target.version),
        overrides=list(dict.fromkeys(overrides)),
        stand_ins=list(dict.fromkeys(stand_ins)),
    )


def _named(node: NodePlan, server: str, number: int) -> NodePlan:
    return replace(node, needs=replace(node.needs, name=f"{server} node {number}"))


def share_of(scenario: Scenario, allocation: Allocation, role: str, number: int) -> Allocation:
    """Gives one replica's devices, hosts and ports, for a launch that has them to itself."""
    place = [one[:2] for one in scenario.replicas].index((role, number))
    return replace(_shares(scenario, allocation)[place], other_ranks=0)


def allocation_for(part: Scenario, case: Scenario, allocation: Allocation) -> Allocation:
    """Where each replica has its own hosts, a plain server as the reference gets a decoder's."""
    is_apart = case.roles and not part.roles and len(allocation.hosts) > 1
    return share_of(case, allocation, DECODE, 0) if is_apart else allocation


def _shares(scenario: Scenario, allocation: Allocation) -> list[Allocation]:
    """Divides the case's devices, hosts and ports among its replicas."""
    shares, ranks_before, hosts_before = [], 0, 0
    hosts, cores_per_rank = allocation.hosts, len(allocation.cores) // scenario.ranks
    for replica, ports in zip(scenario.replicas, ports_of_servers(scenario), strict=True):
        ranks, nodes = replica.scenario.parallel.topology.world_size, replica.scenario.nodes
        own = replace(allocation, ports=[port + ports.first for port in allocation.ports])
        if allocation.node_per_rank:
            own = replace(own, other_ranks=scenario.ranks - ranks)
        elif len(hosts) > 1:  # each node has a host to itself, which may have GPUs to spare
            each, places = (
                len(allocation.gpus) // len(hosts),
                range(hosts_before, hosts_before + nodes),
            )
            gpus = [g for n in places for g in allocation.gpus[n * each :][: ranks // nodes]]
            own = replace(own, gpus=gpus, hosts=hosts[places.start : places.stop])
        else:
            own = replace(own, gpus=allocation.gpus[ranks_before : ranks_before + ranks])
        if allocation.device == "cpu" and not hosts and cores_per_rank >= _CORES_OF_ITS_OWN:
            cores = allocation.cores[ranks_before * cores_per_rank :][: ranks * cores_per_rank]
            own = replace(own, cores=cores)
        shares.append(own)
        ranks_before, hosts_before = ranks_before + ranks, hosts_before + nodes
    return shares


def _transfer_config(
    replica: Replica, allocation: Allocation, ports: ServerPorts
) -> dict[str, Any] | None:
    """Fills in what the scenario leaves open. None if it has turned the connector off."""
    given = transfer_config_in(replica.scenario.args)
    if given is None:
        return None
    config: dict[str, Any] = {"kv_connector": transfer.NIXL}
    config |= {"kv_role": transfer.KV_ROLES[replica.role or ""]} | given
    if not transfer.uses_nixl(config):
        config.setdefault("kv_port", allocation.ports[0] + ports.side_channels)
    elif allocation.device == "cpu":
        config["kv_buffer_device"] = "cpu"
    return config


def _as_a_case(server: Scenario, config: dict[str, Any] | None, fault: Fault | None) -> Scenario:
    """Only a lost rank is something that the server has to notice by itself."""
    args = {name: value for name, value in server.args.items() if not is_transfer_flag(name)}
    args |= {transfer.TRANSFER_FLAG: config} if config else {}
    is_of_a_rank = fault is not None and fault.victim_rank is not None
    return server.model_copy(update={"args": args, "fault": fault if is_of_a_rank else None})


def _connected(
    service: Service,
    config: dict[str, Any] | None,
    scenario: Scenario,
    target: Target,
    allocation: Allocation,
    ports: ServerPorts,
) -> Service:
    """Gives each node the variables of NIXL's side channel and of its transport."""
    if not (config and transfer.uses_nixl(config)):
        return service
    nodes, addresses = [], {host.name: host.address for host in allocation.hosts}
    for node in service.nodes:
        address = addresses.get(node.needs.host or "", LOOPBACK)
        env = {transfer.SIDE_CHANNEL_HOST: address, "VLLM_HOST_IP": address}
        if address == LOOPBACK:  # else UCX listens on every interface
            env["UCX_NET_DEVICES"] = "lo"
        if allocation.device == "cpu":
            env["UCX_TLS"] = "tcp,self"
        if scenario.fault and not has(target.version, Feature.KV_LEASE):
            env[transfer.ABORT_TIMEOUT] = str(transfer.DEFAULT_LEASE)  # else eight minutes
        port = {transfer.SIDE_CHANNEL_PORT: str(allocation.ports[0] + ports.side_channels)}
        nodes.append(replace(node, env=env | node.env | port))
    lease = transfer.lease_of(config, nodes[0].env, target.version)
    return replace(service, nodes=nodes, uses_nixl=True, kv_lease=lease)


def _router(
    case: Case,
    target: Target,
    model: ReadyModel,
    allocation: Allocation,
    services: list[Service],
    of_a_decoder: Plan,
) -> Service:
    """Runs the router where vLLM runs, without devices. Every server is on its host."""
    scenario = case.scenario
    port = allocation.ports[0] + ports_of_servers(scenario)[-1].end
    urls: dict[str, list[str]] = {PREFILL: [], DECODE: []}
    for service in services:
        assert service.server
        urls[service.server.role] += [
            f"http://{LOOPBACK}:{one.port}" for one in service.api_servers
        ]
    needs = node_checks.needs_of("", case, target, model)
    needs = replace(needs, host=allocation.hosts[0].name if allocation.hosts else None)
    folder = None
    if isinstance(scenario.router, list):
        folder = str(case.file.parent.resolve())
        values = {"host": LOOPBACK, "port": str(port), "model": of_a_decoder.model_names[0]}
        command = _own_router(scenario.router, values, urls, target, Path(folder))
        scripts = (Path(folder, word).resolve() for word in command if word.endswith(".py"))
        folders = {folder, *(str(script.parent) for script in scripts if script.is_file())}
        needs = replace(needs, read_only=tuple(sorted({*needs.read_only, *folders})))
    else:
        assert scenario.router == VLLM_ROUTER
        command = _vllm_router(port, urls, target)
    env = {"PYTHONUNBUFFERED": "1", "CUDA_VISIBLE_DEVICES": "", "NO_COLOR": "1"}
    env |= {"OPENAI_API_KEY": of_a_decoder.api_key} if of_a_decoder.api_key else {}
    node = NodePlan(needs, command, env, {"TMPDIR": "tmp"}, folder=folder)
    return Service([node], port, Readiness.PORT, signal.SIGTERM, signals_group=True)


def _vllm_router(port: int, urls: dict[str, list[str]], target: Target) -> list[str]:
    """By its module, since a package that is added to an image has no console script."""
    return [
        *(target.python, "-m", "vllm_router.launch_router", "--vllm-pd-disaggregation"),
        *(word for role, own in urls.items() for url in own for word in (f"--{role}", url)),
        *("--host", LOOPBACK, "--port", str(port), "--policy", "round_robin"),
        *("--prometheus-host", LOOPBACK, "--prometheus-port", str(port + 1)),
        *("--worker-startup-check-interval", "1", "--health-check-interval-secs", _HEALTH_CHECKS),
    ]


def _own_router(
    words: list[str],
    values: dict[str, str],
    urls: dict[str, list[str]],
    target: Target,
    folder: Path,
) -> list[str]:
    """A list's name gives a word for each server, or within a word all of them with commas."""
    lists = {f"{role}_urls": own for role, own in urls.items()}
    lists |= {f"{role}_hosts": [LOOPBACK] * len(own) for role, own in urls.items()}
    lists |= {f"{role}_ports": [u.rpartition(":")[2] for u in own] for role, own in urls.items()}
    values = values | {name: ",".join(items) for name, items in lists.items()}
    whole = {f"{{{name}}}": items for name, items in lists.items()}
    command = [part for word in words for part in whole.get(word) or filled_in([word], values)]
    if command[0] in ("python", "python3"):
        return [target.python, *command[1:]]
    if command[0].endswith(".py"):
        return [target.python, *command]
    return [str(folder / command[0]) if "/" in command[0] else command[0], *command[1:]]
