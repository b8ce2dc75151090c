"""What reproduce.py needs for a case with roles, or with several API servers."""

import random
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from harness.backends.agent.supervisor.loopback import LOOPBACK
from harness.core.compat import transfer
from harness.core.compat.markers import PROMPT_TOKEN_SOURCES_METRIC
from harness.core.kinds import Kind
from harness.core.recording.format import EventKind, NodeFields
from harness.core.topology import DECODE, PREFILL, ROUTER
from harness.repro.bundle.standalone import Standalone, StepsBatch
from harness.run.load import patterns
from harness.run.transfers import PROMPT_TOKENS
from harness.scenario.ports import ports_of_servers
from harness.scenario.requests import Batch
from harness.scenario.roles import VLLM_ROUTER
from harness.scenario.schema import Scenario
from harness.targets.models import context_for

_GPUS = "CUDA_VISIBLE_DEVICES"


def has_several_api_servers(scenario: Scenario) -> bool:
    return bool(scenario.roles) or scenario.parallel.load_balancing != "internal"


class StandaloneServers(Standalone):
    """The servers keep their recorded ports, since flags and variables refer to them."""

    def case(self) -> dict[str, Any]:
        nodes, ports = self.replay.manifest["nodes"], {PREFILL: list[int](), DECODE: list[int]()}
        started, engines, gpus = [], list[list[int | None]](), count()
        for name, role, places, dp in self._servers():
            started += [
                self._with_gpus(self._node(nodes[n]), gpus) | {"name": name} for n in places
            ]
            own = [port for n in places if (port := _port_of(nodes[n]))]
            ports[role] += own
            each = dp // len(own) if role == DECODE else 0
            engines += [[port, rank if each > 1 else None] for port in own for rank in range(each)]
        routes: dict[str, Any] = ports | {"engines": engines, ROUTER: None}
        if router := self._router():
            started.append(router[0])
            routes[ROUTER] = router[1]
        routes["first_step"] = transfer.for_prefiller({})
        if self._is_recomputed:
            routes["computed"] = f'{PROMPT_TOKEN_SOURCES_METRIC}.*"{transfer.COMPUTED}".* (.+)'
        return self._without_nodes() | {"nodes": started, "routes": routes, "needs": self._needs()}

    def gaps(self) -> Iterator[str]:
        yield from super().gaps()
        kinds = {cause.kind for cause in self.replay.verdict.causes if not cause.line}
        if Kind.KV_TRANSFER in kinds and not self._is_recomputed:
            yield "check the counters of transfers"

    @property
    def _is_recomputed(self) -> bool:
        """Only NIXL brings every token, so that any count of computed ones shows the failure."""
        cause, servers = self.replay.root_cause, self.replay.manifest.get("servers", ())
        is_reported = cause is not None and "computes prompts itself" in cause.message
        return is_reported and any(one["uses_nixl"] for one in servers)

    def _servers(self) -> list[tuple[str, str, list[int], int]]:
        """Gives the name, role, nodes and DP size of each vLLM that starts at the beginning."""
        manifest = self.replay.manifest
        return [
            (f"{one['role']}{one['replica']}", one["role"], one["nodes"], one["topology"]["dp"])
            for one in manifest.get("servers", ())
            if not (one["is_restarted"] or one["role"] == ROUTER)
        ] or [("", DECODE, [*range(len(manifest["nodes"]))], manifest["topology"]["dp"])]

    def _with_gpus(self, node: dict[str, Any], free: Iterator[int]) -> dict[str, Any]:
        """Numbers the GPUs anew, since each container and each host has counted its own from 0."""
        env = node["env"]
        if env.get(_GPUS):
            own = islice(free, env[_GPUS].count(",") + 1)
            env[_GPUS] = "0" if self.replay.manifest.get("share_gpu") else ",".join(map(str, own))
        if transfer.SIDE_CHANNEL_HOST in env:
            env |= {transfer.SIDE_CHANNEL_HOST: LOOPBACK, "UCX_NET_DEVICES": "lo"}
        return node

    def _router(self) -> tuple[dict[str, Any], int] | None:
        manifest, folder = self.replay.manifest, self.replay.case.file.parent.resolve()
        own = next((one for one in manifest.get("servers", ()) if one["role"] == ROUTER), None)
        if own is None:
            return None
        names = {manifest["target"]["python"]: "{python}"} | self.own_files
        names |= {str(folder / word): name for word, name in self.own_files.items()}
        command = [names.get(word, word) for word in manifest["nodes"][own["nodes"][0]]["command"]]
        env = {"PYTHONUNBUFFERED": "1", "OPENAI_API_KEY": self._without_nodes()["api_key"]}
        first = _port_of(manifest["nodes"][0]) or 0
        port = first + ports_of_servers(self.replay.case.scenario)[-1].end
        return {"command": command, "env": env, "name": ROUTER}, port

    def _needs(self) -> list[str]:
        has_nixl = any(one["uses_nixl"] for one in self.replay.manifest.get("servers", ()))
        needed = {"nixl": has_nixl, VLLM_ROUTER: self.replay.case.scenario.router == VLLM_ROUTER}
        return [name for name in needed if needed[name]]

    def _port_word(self, recorded: str) -> str:
        return recorded

    def _batches(self) -> Iterator[Batch | StepsBatch]:
        """Begins with as many long prompts as have shown the transfer."""
        case, sent = self.replay.case, self.recording.all(EventKind.REQUEST)
        if case.scenario.roles:
            asked = (role.scenario.flags.get("max-model-len") for role in case.by_role)
            context = min((n for n in asked if type(n) is int and n > 0), default=context_for(case))
            length = max(1, min(PROMPT_TOKENS, context - 4))
            chance = random.Random(f"{case.scenario.seed}/transfers")
            many = max(case.scenario.ranks, sum(r.fields["stage"] == "transfer" for r in sent))
            yield Batch([patterns.fresh(chance, length) for _ in range(many)])
        yield from super()._batches()


def _port_of(node: NodeFields) -> int | None:
    words = node["command"]
    return int(words[words.index("--port") + 1]) if "--port" in words else None
