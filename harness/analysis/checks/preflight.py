"""Telling the machine's fault from vLLM's, by the recording of a plain all-reduce.

An all-reduce that fails says nothing yet, since torch and NCCL are the target's. It takes a fault
that shows without them, or a known-good target that fails too.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from harness.analysis.checks.gpus import hardware_events
from harness.analysis.checks.stacks import FOR_PEERS
from harness.analysis.logs.servers import servers_in
from harness.core.compat import waits
from harness.core.compat.builds import cuda_of_number, mismatch, runs
from harness.core.kinds import Kind
from harness.core.recording.format import (
    KNOWN_GOOD,
    PREFLIGHT,
    CollectiveFields,
    EventKind,
    Manifest,
    NodeFactsFields,
)
from harness.core.recording.reader import Recording
from harness.core.text import counted
from harness.core.topology import Server
from harness.core.verdict import Check, Failure, Outcome, Preflight, Status, Verdict

_STEPS = {
    "import": "importing torch",
    "connect": "connecting over gloo",
    "nccl": "NCCL's all-reduce",
    "peers": "copying between GPUs",
}
_SHM_FOR_A_RANK = 32 << 20
_FABRIC_NOT_READY = 802

_OF_THE_SET_UP = (Kind.NCCL_ERROR, Kind.COLLECTIVE_TIMEOUT, Kind.CUDA_ERROR, Kind.SHM_EXHAUSTED)


@dataclass(frozen=True)
class MachineFault:
    """Something that is wrong with the machine, and how to fix it."""

    cause: str
    fix: str
    steps: tuple[str, ...]  # whose failure it explains
    variable: str | None = None


class Collective:
    """One recording of the plain all-reduce: how far it came, and what it saw of the machine."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.manifest = recording, recording.manifest
        self._facts: dict[int, NodeFactsFields] = {}
        self._ranks: dict[int, CollectiveFields] = {}
        failed = []
        for event in recording.all(EventKind.COLLECTIVE):
            if "facts" in event.fields:
                self._facts[event.fields["node"]] = event.fields["facts"]
                continue
            self._ranks.setdefault(event.fields["rank"], {}).update(event.fields)
            if "error" in event.fields or "code" in event.fields:
                failed.append(event.fields["rank"])
        self.size: int = self.manifest["topology"]["tp"]
        behind = [n for n in range(self.size) if self._ranks.get(n, {}).get("step") != "done"]
        self.rank = next((n for n in (*failed, *behind) if n in behind), None)
        self.step = None if self.rank is None else self._ranks.get(self.rank, {}).get("step")
        self.obstacle = _obstacle(recording)
        self.passed = self.rank is None and not self.obstacle

    @property
    def failed_on_the_machine(self) -> bool:
        """Whether it failed after importing torch, and so while using the network or the GPUs."""
        return not self.obstacle and self.step not in (None, "import")

    @property
    def summary(self) -> str:
        if self.obstacle:
            return f"the plain all-reduce could not be run: {self.obstacle}"
        backend = "NCCL" if self.manifest["device"] == "cuda" else "gloo"
        what = f"a plain all-reduce ({backend}, {counted(self.size, 'rank')})"
        if self.rank is None:
            return f"{what} works, with {', '.join(self._observations())}"
        own = self._ranks.get(self.rank, {})
        ending = f"it exited with code {own['code']}" if "code" in own else "it hangs"
        step = _STEPS.get(self.step or "", "starting")
        return f"{what} fails on rank {self.rank} in {step}: {own.get('error', ending)}"

    def faults(self) -> list[MachineFault]:
        """Returns the faults that show without torch, whether or not they did harm."""
        steps = tuple(_STEPS)[1:]
        found = [
            MachineFault(message, "Take that GPU out of service.", steps)
            for _, message in hardware_events(self.recording)
        ]
        for node, facts in self._facts.items():
            found += _of_interfaces(self.manifest["nodes"][node]["env"], facts["interfaces"])
            found += self._of_gpus(facts) if self.manifest["device"] == "cuda" else []
        return found

    def _of_gpus(self, facts: NodeFactsFields) -> list[MachineFault]:
        found, free = [], facts["shm_free"]
        # A container's has the size that the scenario gives it.
        is_hosts = self.manifest["runtime"] != "docker"
        if is_hosts and free is not None and free < _SHM_FOR_A_RANK * self.size and self.size > 1:
            cause = f"/dev/shm has only {free >> 20} MiB to write to"
            found.append(
                MachineFault(cause, "Enlarge or empty /dev/shm; 1 GiB is wise.", ("nccl",))
            )
        if facts.get("cuda_init") == _FABRIC_NOT_READY:
            cause = "the driver says that the system is not ready (error 802)"
            fix = "Start nvidia-fabricmanager, in the driver's version."
            found.append(MachineFault(cause, fix, ("nccl",)))
        built, offered = self._of_torch("cuda"), _driver_cuda(facts)
        if built and offered and not runs(offered, built):
            found.append(MachineFault(*mismatch(offered, built), ("nccl",)))
        return found

    def _of_torch(self, name: Literal["torch", "cuda"]) -> str | None:
        return next((own[name] for own in self._ranks.values() if own.get(name)), None)

    def _observations(self) -> list[str]:
        facts, words = self._facts[0], [f"torch {self._of_torch('torch')}"]
        if self.manifest["device"] == "cuda":
            offered = _driver_cuda(facts) or "unknown"
            words.append(f"CUDA {self._of_torch('cuda')} on a driver for {offered}")
            pairs = sum(len(own.get("peers", ())) for own in self._ranks.values()) // 2
            words.append(f"peer access between {counted(pairs, 'pair')} of GPUs")
        free = facts["shm_free"]
        return words + ([] if free is None else [f"{free / (1 << 30):.1f} GiB free in /dev/shm"])


def _obstacle(recording: Recording) -> str | None:
    """Returns what kept the all-reduce from running at all."""
    if error := recording.first(EventKind.MACHINE_ERROR):
        return error.fields["message"] or "an error without a message"
    cut = recording.first(EventKind.INTERRUPTED) or recording.first(EventKind.SKIPPED)
    return cut.fields["reason"] if cut else None


def _of_interfaces(env: Mapping[str, str], up: list[str]) -> list[MachineFault]:
    wrong = {}
    if (gloo := env.get("GLOO_SOCKET_IFNAME")) and not set(gloo.split(",")) <= set(up):
        wrong["GLOO_SOCKET_IFNAME"] = "connect"
    if (nccl := env.get("NCCL_SOCKET_IFNAME")) and not any(_nccl_takes(nccl, n) for n in up):
        wrong["NCCL_SOCKET_IFNAME"] = "nccl"
    return [
        MachineFault(
            f"this machine's {name}={env[name]} does not fit the network interfaces that are up",
            f"Unset {name}, or set it to one of {', '.join(up)}.",
            (step,),
            name,
        )
        for name, step in wrong.items()
    ]


def _nccl_takes(setting: str, interface: str) -> bool:
    """Whether NCCL_SOCKET_IFNAME admits an interface.

    `^` excludes, `=` asks for whole names, and otherwise they are prefixes.
    """
    listed = setting.removeprefix("^")
    names = tuple(name.partition(":")[0] for name in listed.removeprefix("=").split(","))
    is_named = interface in names if listed.startswith("=") else interface.startswith(names)
    return is_named != setting.startswith("^")


def _driver_cuda(facts: NodeFactsFields) -> str | None:
    return cuda_of_number(facts["driver_cuda"]) if facts.get("driver_cuda") else None


def failed_in_set_up(verdict: Verdict) -> bool:
    """Whether startup failed in setting up CUDA or collectives, as a bad machine would cause."""
    root = verdict.root_cause
    if not (root and verdict.is_unexpected_failure and root.phase == "startup") or verdict.part:
        return False
    waiting = (g for g in verdict.hang.groups if g.doing == FOR_PEERS) if verdict.hang else ()
    texts = [root.function or "", root.message, *(text for _, text in root.excerpt)]
    texts += [frame for group in waiting for frame in group.frames]
    is_connecting = "gloo" in root.message.lower() or any(map(waits.CONNECTING.search, texts))
    return root.kind in _OF_THE_SET_UP or is_connecting


def server_in_set_up(manifest: Manifest, verdict: Verdict) -> Server | None:
    """With roles, gives the server whose start failed, or in doubt the one with most ranks."""
    root, servers = verdict.root_cause, [one for one in servers_in(manifest) if not one.is_router]
    named = [
        one for one in servers if root and (one.role, one.replica) == (root.role, root.replica)
    ]
    return max(named or servers, key=lambda one: one.topology.world_size, default=None)


def env_in_set_up(manifest: Manifest, verdict: Verdict) -> dict[str, str]:
    server = server_in_set_up(manifest, verdict)
    return manifest["nodes"][server.nodes.start if server else 0]["env"]


def assess(own: Collective, good: Collective | None, env: Mapping[str, str] | None) -> Preflight:
    """Says whether the machine is at fault, in which case the result has a `fix`.

    `own` ran with the target and `good` with the known-good one. `env` is that of the case that
    failed, if there is one.
    """
    if own.passed or not own.failed_on_the_machine:
        return Preflight(own.passed, own.summary)
    plain = own.manifest["nodes"][0]["env"]
    for fault in own.faults():
        name = fault.variable
        if name and env is not None and env.get(name) != plain.get(name):
            # The scenario sets it otherwise, so the case never met this fault.
            return Preflight(False, f"{own.summary}; but only without the scenario's {name}")
        if own.step in fault.steps:
            return Preflight(False, fault.cause, fault.fix)
    if good is None:
        return Preflight(False, f"{own.summary}; nothing points at the machine")
    spec = good.manifest.get("target", {}).get("spec", "the known-good target")
    if not good.failed_on_the_machine:
        return Preflight(False, f"{own.summary}; with {spec}, {good.summary}")
    fix = "Turn off ACS or the IOMMU, or set NCCL_P2P_DISABLE=1." if good.step == "peers" else None
    fix = fix or f"Fix what the first error in {KNOWN_GOOD}/ranks/ names, or use another machine."
    return Preflight(False, f"also with the known-good {spec}, {good.summary}", fix)


def assess_folder(recording: Recording, env: Mapping[str, str] | None) -> Preflight | None:
    own, good = recording.part(PREFLIGHT), recording.part(KNOWN_GOOD)
    return assess(Collective(own), Collective(good) if good else None, env) if own else None


def with_preflight(verdict: Verdict, recording: Recording) -> Verdict:
    """Turns a failed startup into an error of the machine, if the preflight shows it is one."""
    if not failed_in_set_up(verdict):
        return verdict
    found = verdict.preflight = assess_folder(recording, env_in_set_up(recording.manifest, verdict))
    if not (found and found.fix and verdict.root_cause):
        if found and not found.passed and not recording.part(KNOWN_GOOD):
            verdict.next_steps.insert(0, "--known-good TARGET tells the machine from the target.")
        return verdict
    return replace(
        verdict,
        outcome=Outcome.ERROR,
        checks=verdict.checks | {Check.STARTUP: Status.ERROR},
        root_cause=Failure(kind=Kind.MACHINE, phase="startup", message=found.summary),
        other_failures=[],
        consequences=verdict.causes + verdict.consequences,
        cause_is_missing=False,
        silent_ranks=[],
        next_steps=[found.fix],
    )
