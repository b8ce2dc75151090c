"""A server that answers at once, so that only the client is measured. It prints its port."""

import asyncio
import json

from aiohttp import web


class Mock:
    def __init__(self) -> None:
        self.answered = self.open = self.most_open = 0
        self.hold_for = 0  # no stream goes beyond its first token until this many are open
        self._all_open = asyncio.Event()

    async def complete(self, request: web.Request) -> web.StreamResponse:
        tokens = (await request.json())["max_tokens"]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        chunks = [{"choices": [{"text": " w", "finish_reason": None}]}] * (tokens - 1)
        chunks += [{"choices": [{"text": " w", "finish_reason": "length"}]}]
        chunks += [{"choices": [], "usage": {"completion_tokens": tokens, "prompt_tokens": 1}}]
        events = [f"data: {json.dumps(chunk)}\n\n".encode() for chunk in chunks]
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        await response.write(events[0])
        if self.open >= self.hold_for:
            self._all_open.set()
        await self._all_open.wait()
        await response.write(b"".join(events[1:]) + b"data: [DONE]\n\n")
        self.open -= 1
        self.answered += 1
        return response

    async def reset(self, request: web.Request) -> web.Response:
        counts = {"answered": self.answered, "most_open": self.most_open}
        self.answered = self.most_open = 0
        self.hold_for = int(request.query["hold_for"])
        self._all_open.clear()
        return web.json_response(counts)


async def main() -> None:
    mock, app = Mock(), web.Application()
    app.add_routes([web.post("/v1/completions", mock.complete), web.get("/reset", mock.reset)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
