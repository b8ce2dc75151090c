"""One URL for another program's requests, where the harness's own client does the routing."""

import json
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from harness.backends.agent.supervisor.loopback import LOOPBACK
from harness.core.compat.transfer import for_prefiller
from harness.core.topology import PREFILL
from harness.run.load.client import Client
from harness.run.routing import RoutingClient, hand_over

_LARGEST_REQUEST = 1 << 30


def proxy_for(client: RoutingClient) -> AbstractAsyncContextManager[int]:
    return on_loopback(partial(_forward, client))


@asynccontextmanager
async def on_loopback(handler: Handler) -> AsyncIterator[int]:
    """Serves on a loopback port, which it yields. A client that hangs up ends its request."""
    app = web.Application(client_max_size=_LARGEST_REQUEST)
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, LOOPBACK, 0, backlog=4096).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


async def _forward(client: RoutingClient, request: web.Request) -> web.StreamResponse:
    if not client.accepts(request.headers.get("Authorization")):
        return error_response(401, "Unauthorized")
    data = await request.read()
    is_work = request.method == "POST" and request.path.endswith("/completions")
    # Whoever asks for metrics twice must meet the same server.
    prefiller, decoder = client.next_route(None) if request.method == "POST" else client.first_route
    if prefiller and is_work:
        with suppress(ValueError, TypeError):  # the decoder then says what is wrong with it
            body = dict(await request.json())
            handover = await hand_over(prefiller, request.path, for_prefiller(body))
            if handover.error and not handover.error.startswith("HTTP 4"):
                return error_response(502, f"in the {PREFILL} step: {handover.error}")
            data = json.dumps(body | handover.keys).encode()
    return (await pass_on(decoder.endpoint.client, request, data, decoder.name))[0]


async def pass_on(
    client: Client, request: web.Request, data: bytes, name: str
) -> tuple[web.StreamResponse, bool]:
    """Gives the answer of the server with this name, and whether that sent all that was wanted."""
    kind = {"Content-Type": request.headers.get("Content-Type", "application/json")}
    response = web.StreamResponse()
    try:
        async with client.send(request.method, request.path_qs, data, kind) as got:
            response.set_status(got.status)
            response.headers["Content-Type"] = got.headers.get("Content-Type", "text/plain")
            await response.prepare(request)
            async for part in got.content.iter_any():
                try:
                    await response.write(part)
                except ConnectionError:  # the program has hung up, which is not the server's fault
                    break
    except (aiohttp.ClientError, OSError) as error:
        if not response.prepared:
            return error_response(502, f"the connection to {name} broke: {error}"), False
        if request.transport:  # so that the program sees a broken answer too
            request.transport.abort()
        return response, False
    return response, True


def error_response(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)
