"""Runs on an SSH host, and joins one node's supervisor to the connection's streams."""

import asyncio
import json
import os
import sys
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter

from harness.backends import local
from harness.backends.agent.supervisor import scratch
from harness.backends.base import Channel, Runtime
from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds

JOB = "VLLM_HARNESS_NODE"
_TICK = 0.1
_KILL_PATIENCE = 40.0  # a supervisor tries for 30 s


def main() -> None:
    try:
        asyncio.run(_carry(json.loads(os.environ.pop(JOB))))
    except (MachineError, OSError) as error:
        sys.exit(str(error))


def runtime_for(needs: NodeNeeds) -> Runtime:
    if not needs.image:
        return local.LocalRuntime()
    from harness.backends.docker import containers, engine  # the SDK is slow to import

    return containers.DockerRuntime(engine.connect())


async def _carry(job: dict[str, Any]) -> None:
    """The node lasts only as long as the process that holds its lease."""
    loop, needs = asyncio.get_running_loop(), TypeAdapter(NodeNeeds).validate_python(job["needs"])
    for name in job["unset"]:
        os.environ.pop(name, None)
    requests = asyncio.StreamReader(limit=1 << 26)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(requests), sys.stdin)
    transport, protocol = await loop.connect_write_pipe(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), sys.stdout
    )
    transport.set_write_buffer_limits(0)
    answers = asyncio.StreamWriter(transport, protocol, None, loop)
    channel = await runtime_for(needs).start(needs)
    passing_in = asyncio.create_task(_pass_in(requests, channel))
    passing_out = asyncio.create_task(_pass_out(channel, answers))
    try:
        while not (passing_out.done() or scratch.has_ended(job["holder"])):
            await asyncio.wait([passing_out], timeout=_TICK)
        if not passing_out.done():
            print("the connection that held its lease has ended", file=sys.stderr)
            transport.abort()  # nobody reads, and the supervisor must not wait for that
            channel.end_input()
            await asyncio.wait([passing_out], timeout=_KILL_PATIENCE)
    finally:
        passing_in.cancel()
        passing_out.cancel()
        await asyncio.wait([passing_in, passing_out])
        sys.stderr.write(await channel.destroy())


async def _pass_in(requests: asyncio.StreamReader, channel: Channel) -> None:
    # By whole lines, since a container's channel sends pings of its own between them.
    while (line := await requests.readline()).endswith(b"\n"):
        channel.send(line)
    channel.end_input()


async def _pass_out(channel: Channel, answers: asyncio.StreamWriter) -> None:
    async for data in channel.output():
        if not answers.is_closing():
            answers.write(data)
            with suppress(ConnectionError):
                await answers.drain()
