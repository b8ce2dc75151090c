"""The back end that runs cases on a list of hosts, under each host's own leases."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Literal

from harness.backends.backend import (
    Backend,
    CaseNeeds,
    ContainerUse,
    Reservation,
    Spread,
    suitable_gpus,
)
from harness.backends.host.backend import BYTES_FOR_A_RANK, CORES_FOR_A_RANK
from harness.backends.host.leases import Claim, Registry
from harness.backends.ssh import hosts
from harness.backends.ssh.connection import Connection, NotInstalled, connected, ssh_command
from harness.backends.ssh.hosts import Machine, ask_each
from harness.backends.ssh.runtime import SshRuntime
from harness.backends.survey import allocation_from, placeholders, question
from harness.core import cache
from harness.core.errors import CannotRunHere, MachineError
from harness.core.gpus import Gpu
from harness.core.plan import Allocation
from harness.core.text import counted, progress
from harness.core.waiting import Wait
from harness.scenario.cases import Case
from harness.scenario.ports import port_blocks
from harness.scenario.schema import Scenario
from harness.scenario.settings import Settings

_CONTAINERS = {
    None: ContainerUse.FOR_IMAGES,
    "docker": ContainerUse.ALWAYS,
    "local": ContainerUse.NEVER,
}
_ANY_NUMBER = 1 << 20  # of the GPUs of a host that a dry run cannot ask


class SshBackend(Backend):
    """Hosts that the user can log in to. Each node of a case gets a host of its own."""

    containers = ContainerUse.FOR_IMAGES
    sends_files = True
    installer = "harness.targets.ssh_hosts:SshInstaller"

    def __init__(self, settings: Settings, device: str) -> None:
        super().__init__(settings, device)
        hosts.require_hosts(settings)
        self._left_out: dict[str, MachineError] = {}

    @classmethod
    def container_use(cls, settings: Settings) -> ContainerUse:
        return _CONTAINERS[settings.ssh_runtime]

    def capacity(self) -> int:
        """Counts GPUs, or cores if the device is the CPU."""
        if not self._machines:
            raise MachineError(self._why_left_out())
        return sum(len(one.gpus) or one.cores for one in self._machines)

    def most_at_once(self) -> int:
        return self.capacity() // (1 if self.device == "cuda" else CORES_FOR_A_RANK) or 1

    def share(self, case: Case) -> int:
        try:
            spread, fitting = self._fitting(case.scenario)
        except NotInstalled:  # in a dry run
            return 0
        return sum(self._count(one, spread) for one in fitting[: spread.nodes])

    def idle_share(self, case: Case) -> int:
        if self.device != "cuda":
            return 0
        return sum(one.idle for one in self._as_they_are_now(self._fitting(case.scenario)[1]))

    @contextmanager
    def reserve(self, needs: CaseNeeds) -> Iterator[Reservation]:
        spread = self._fitting(needs.case.scenario)[0]
        with ExitStack() as stack:
            with self._ready_hosts(needs, spread, stack) as ready:
                allocation = self._lease(needs, spread, ready)
            runtime = SshRuntime({one.host: connection for one, connection in ready.items()})
            reservation = Reservation(allocation, runtime)
            try:
                yield reservation
            finally:
                for connection in ready.values():
                    with suppress(MachineError):  # a lease ends with its connection anyway
                        had_neighbours = connection.call("release")
                        reservation.had_neighbours |= had_neighbours and runtime.shares_shm

    def preview(self, case: Case) -> tuple[Allocation, str | None]:
        """Only a lease says which hosts a case gets, so placeholders stand for them."""
        try:
            spread = self._fitting(case.scenario)[0]
        except NotInstalled:
            spread = self.spread(case.scenario, _ANY_NUMBER)
        allocation = placeholders(super().preview(case)[0], spread.nodes, spread.gpus, spread.ranks)
        return allocation, shlex.join(ssh_command(self.settings, "HOST"))

    def examine(self) -> tuple[Literal["ok", "warning", "error"], str]:
        def line(host: str) -> str:
            try:
                one = hosts.describe(self.settings, self.device, host, may_install=False)
            except NotInstalled:
                return f"{host} answers, and gets the harness with the first run"
            if self.settings.ssh_runtime == "docker" and not one.docker:
                raise MachineError(f"{host} has no Docker engine that you can use")
            has = counted(len(one.gpus), "GPU") if one.gpus else counted(one.cores, "core")
            docker = f"Docker {one.docker}" if one.docker else "no Docker"
            return f"{host} has {has} ({one.idle} idle) and {docker}"

        lines = ask_each(self.settings.ssh_hosts, line).values()
        broken = sum(isinstance(one, MachineError) for one in lines)
        detail = "; ".join(map(str, lines))
        return "error" if broken == len(lines) else "warning" if broken else "ok", detail

    def clean(self) -> list[str]:
        def clean(host: str) -> list[str]:
            with suppress(NotInstalled), connected(self.settings, host, False) as connection:
                return [f"{name} on {host}" for name in connection.call("clean")]
            return []

        removed = []
        for answer in ask_each(self.settings.ssh_hosts, clean).values():
            if isinstance(answer, MachineError):
                progress(f"Warning: {answer}")
            else:
                removed += answer
        return removed

    @cached_property
    def _described(self) -> list[Machine]:
        ask, found = partial(hosts.describe, self.settings, self.device), dict[str, Machine]()
        for host, answer in ask_each(self.settings.ssh_hosts, ask).items():
            if isinstance(answer, MachineError):
                self._leave_out(host, answer)
            elif same := found.get(answer.identity):
                self._leave_out(host, MachineError(f"{host} is another name for {same.host}"))
            else:
                found[answer.identity] = answer
        return list(found.values())

    @property
    def _machines(self) -> list[Machine]:
        return [one for one in self._described if one.host not in self._left_out]

    def _leave_out(self, host: str, error: MachineError) -> None:
        self._left_out[host] = error
        if len(self.settings.ssh_hosts) > 1:
            progress(f"Warning: going on without {host}: {error}")

    def _why_left_out(self) -> str:
        return "; ".join(map(str, self._left_out.values()))

    def _fitting(self, scenario: Scenario) -> tuple[Spread, list[Machine]]:
        """Skips a case that the hosts are too few or too small for, unless some host is broken."""
        machines = self._machines
        spread = self.spread(scenario, max((len(one.gpus) for one in machines), default=0))
        fitting = [one for one in machines if len(self._gpus(one, scenario)) >= spread.gpus]
        if len(fitting) >= spread.nodes:
            return spread, fitting
        asked = counted(spread.nodes, "host")
        asked += f" with {counted(spread.gpus, 'suitable GPU')}" if spread.gpus else ""
        failed = "; ".join(gpu.reason for gpu in self.quarantine.gpus.values())
        if cause := self._why_left_out() or failed:
            raise MachineError(f"needs {asked}, and has {len(fitting)} left: {cause}")
        raise CannotRunHere(f"needs {asked}, and ssh-hosts has {len(fitting)}")

    def _gpus(self, machine: Machine, scenario: Scenario) -> list[Gpu]:
        suitable, _ = suitable_gpus(scenario, machine.gpus, self.settings)
        return [gpu for gpu in suitable if gpu.uuid not in self.quarantine.gpus]

    def _count(self, machine: Machine, spread: Spread) -> int:
        return spread.gpus or min(machine.cores, CORES_FOR_A_RANK * spread.ranks)

    def _as_they_are_now(self, machines: list[Machine]) -> list[Machine]:
        ask = partial(hosts.describe, self.settings, self.device)
        answers = ask_each([one.host for one in machines], ask).values()
        pairs = zip(machines, answers, strict=True)
        return [now if isinstance(now, Machine) else replace(then, idle=-1) for then, now in pairs]

    @contextmanager
    def _ready_hosts(
        self, needs: CaseNeeds, spread: Spread, stack: ExitStack
    ) -> Iterator[dict[Machine, Connection]]:
        """Chooses hosts, and has them fetch all that the case needs while it holds no GPU."""
        while True:
            with self._chosen(needs, spread) as chosen, ExitStack() as connections:
                opened: dict[str, Connection] = {}
                for one in chosen:
                    try:
                        opened[one.host] = connections.enter_context(
                            connected(self.settings, one.host)
                        )
                        opened[one.host].target(needs.target.recipe or "")
                    except MachineError as error:
                        self._leave_out(one.host, error)
                if any(one.host in self._left_out for one in chosen):
                    continue
                with Wait("getting the case's files to its hosts"):
                    done = ask_each(opened, partial(_deliver, opened, needs))
                for failure in filter(None, done.values()):
                    raise failure
                stack.enter_context(connections.pop_all())
                yield {one: opened[one.host] for one in chosen}
                return

    @contextmanager
    def _chosen(self, needs: CaseNeeds, spread: Spread) -> Iterator[list[Machine]]:
        """Chooses a case's hosts. Until the block ends, other cases count its share as taken."""
        fitting = self._fitting(needs.case.scenario)[1]
        if len(fitting) == spread.nodes:
            yield fitting
            return
        registry = Registry(cache.entry_path("ssh", "chosen"))
        try:
            with registry.locked():
                others = registry.others(0).values()
                room = {
                    one.host: one.idle - sum(c.count for c in others if one.host in c.choices)
                    for one in self._as_they_are_now(fitting)
                }
                count = self._count(fitting[0], spread)
                # Of those that have room, the fullest, which leaves whole hosts for large cases.
                order = sorted(room, key=lambda host: (room[host] < count, abs(room[host] - count)))
                names = order[: spread.nodes]
                registry.publish(Claim(who=needs.case.id, choices=names, count=count))
            yield [one for one in fitting if one.host in names]
        finally:
            registry.withdraw(None)

    def _lease(
        self, needs: CaseNeeds, spread: Spread, ready: dict[Machine, Connection]
    ) -> Allocation:
        scenario, leases = needs.case.scenario, {}
        # In an order that all users agree on, so that two cases never wait for each other.
        for one in sorted(ready, key=lambda one: one.identity):
            claim = Claim(
                who=needs.case.id,
                choices=[gpu.uuid for gpu in self._gpus(one, scenario)],
                count=self._count(one, spread),
                memory=0 if spread.gpus else spread.ranks * BYTES_FOR_A_RANK,
                is_alone=needs.exclusive,
                port_blocks=port_blocks(scenario),
            )
            with Wait(f"waiting for a lease on {one.host}", is_announced=True):
                leases[one] = ready[one].call("lease", claim=claim.model_dump(), device=self.device)
        asked = question(needs, {one.host: one.address for one in ready}, wants_gpus=False)
        reports = [
            ready[one].call("survey", asked=asked | {"name": one.host}, recipe=needs.target.recipe)
            | leases[one]
            for one in ready
        ]
        gpus = [gpu for one in ready for gpu in one.gpus if gpu.uuid in leases[one]["held"]]
        return replace(
            allocation_from(reports, 0, None),
            device=self.device,
            gpus=gpus,
            node_per_rank=self.settings.share_gpu,
        )


def _deliver(opened: dict[str, Connection], needs: CaseNeeds, host: str) -> None:
    for launch in needs.launches:
        opened[host].deliver(launch)
