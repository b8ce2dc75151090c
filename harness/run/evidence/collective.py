"""The plain all-reduce as a launch: on a case's nodes, in place of vLLM."""

import json
from dataclasses import replace

from harness.backends.agent.supervisor.loopback import LOOPBACK
from harness.core.gpus import Gpu
from harness.core.plan import Allocation, Plan, Readiness
from harness.core.recording.format import EventKind, Line
from harness.core.waiting import Wait
from harness.run.deployment import Deployment
from harness.run.evidence.gpu_monitor import GpuMonitor
from harness.run.evidence.instruments import DRIVERS

_TO_CONNECT = 60  # seconds
_IN_ALL = 150.0


def plan_collective(plan: Plan, allocation: Allocation, ranks: int) -> Plan:
    """Changes a case's plan so that its nodes run the all-reduce script."""
    each, nodes = ranks // len(plan.nodes), []
    for index, node in enumerate(plan.nodes):
        job = {
            "mark": plan.report_mark,
            "device": allocation.device,
            "size": ranks,
            "ranks": list(range(index * each, (index + 1) * each)),
            "address": allocation.hosts[0].address if len(allocation.hosts) > 1 else LOOPBACK,
            "port": allocation.ports[2],
            "patience": _TO_CONNECT,
        }
        nodes.append(
            replace(
                node,
                command=[node.needs.python, plan.on_nodes(str(DRIVERS / "collective.py"))],
                env=node.env | ({"NCCL_DEBUG": "INFO"} if allocation.gpus else {}),
                private_files={"HARNESS_JOB": json.dumps(job)},
                folder=None,
                arguments={},
                ray=None,
            )
        )
    service = replace(plan.services[0], nodes=nodes, readiness=Readiness.OUTPUT)
    return replace(plan, services=[service], overrides=[])


async def run_collective(deployment: Deployment, used: list[Gpu]) -> None:
    def on_line(line: Line) -> None:
        if text := line.text.partition(deployment.plan.report_mark)[2]:
            deployment.record(EventKind.COLLECTIVE, node=line.node, **json.loads(text))

    deployment.on_line = on_line
    await deployment.reach_nodes()
    async with GpuMonitor(deployment, used):
        deployment.spawn()
        with Wait("running the all-reduce"):
            has_ended = await deployment.ends_within(_IN_ALL)
        if not has_ended:
            deployment.record(EventKind.GAVE_UP, stage="collective", seconds=_IN_ALL)
