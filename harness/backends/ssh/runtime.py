"""Nodes on SSH hosts. Each has a connection of its own, which carries its supervisor's streams."""

import asyncio
import json
from collections.abc import Mapping
from functools import partial

from harness.backends.base import Channel, Evicted
from harness.backends.pipes import PipeChannel
from harness.backends.ssh import install, node
from harness.backends.ssh.connection import (
    LOGIN_PATIENCE,
    LOST,
    Connection,
    last_words,
    ssh_command,
)
from harness.backends.ssh.hosts import first_that_answers
from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds
from harness.scenario.settings import Settings

_CONTAINER_PATIENCE = 300.0


class SshRuntime:
    """Starts nodes on the hosts whose connections hold a case's leases."""

    name = "ssh"

    def __init__(self, holders: Mapping[str, Connection]) -> None:
        self._holders = holders
        self.shares_shm = False  # whether a node has had its host's own /dev/shm

    async def start(self, needs: NodeNeeds) -> Channel:
        holder = self._holder(needs)
        ask = partial(holder.call, "node", given=list(holder.settings.ssh_env))
        try:
            job = await asyncio.to_thread(lambda: ask(needs=holder.deliver(needs)))
        except asyncio.CancelledError:
            holder.close()  # or the thread would wait out a download
            raise
        self.shares_shm |= job["shares_shm"]
        env = {**holder.settings.ssh_env, node.JOB: json.dumps(job)}
        command = ssh_command(holder.settings, holder.host)
        channel = await PipeChannel.open(command, partial(_explain, holder))
        try:
            channel.send(install.start_script(env, node.__name__))
            async with asyncio.timeout(LOGIN_PATIENCE + _CONTAINER_PATIENCE):
                await channel.greeting()  # until then, the shell would read what is sent
        except BaseException:
            await channel.destroy()
            raise
        return channel

    def run_python(self, needs: NodeNeeds, script: str) -> str:
        return self._holder(needs).run_python(needs, script)

    def _holder(self, needs: NodeNeeds) -> Connection:
        return self._holders[needs.host or next(iter(self._holders))]


def _explain(holder: Connection, code: int, errors: str) -> str:
    holder.call("ping")  # without its lease, a node may have shared its GPUs
    said = last_words(errors, holder.settings)
    if code == LOST or code < 0:
        raise Evicted(f"the SSH connection to {holder.host} was lost: {said or 'it was closed'}")
    return said


class UnreservedRuntime:
    """Looks at a target on one host, before a case has any devices."""

    name = "ssh"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    async def start(self, needs: NodeNeeds) -> Channel:
        raise MachineError("nothing can start on an SSH host without a lease")

    def run_python(self, needs: NodeNeeds, script: str) -> str:
        with first_that_answers(self._settings) as connection:
            return connection.run_python(needs, script)
