"""The way to the server for a load's command, lm-eval and a test's own client.

It spares them the URL's prefix, certificate and password, and tells their requests from those of
the server's other clients, which no counter of vLLM does.
"""

import re
from collections import Counter

from aiohttp import web

from harness.run.proxy import error_response, pass_on
from harness.run.running_server.client import ServerClient

_ASKS_THE_MODEL = re.compile(
    r"(?:/v[12])?/(?:(?:chat/)?completions|responses|messages|embeddings|embed|pooling|classify"
    r"|score|rerank|invocations|audio/(?:transcriptions|translations))"
)
_ONLY_READS = re.compile(r"/(?:de)?tokenize")


class Relay:
    """Passes requests on, unless they could change the server."""

    def __init__(self, client: ServerClient, api_key: str | None) -> None:
        self._client, self._api_key = client, api_key
        self.responses: Counter[str] = Counter()  # of the model, by class such as 2xx
        self.refused: set[str] = set()

    async def forward(self, request: web.Request) -> web.StreamResponse:
        is_open = request.method == "GET" and request.path in ("/health", "/metrics", "/version")
        has_key = request.headers.get("Authorization") == f"Bearer {self._api_key}"
        if self._api_key and not (has_key or is_open):  # as vLLM's own check
            self.responses["4xx"] += 1
            return error_response(401, "Unauthorized")
        is_work = request.method == "POST" and bool(_ASKS_THE_MODEL.fullmatch(request.path))
        if not (is_work or request.method == "GET" or _ONLY_READS.fullmatch(request.path)):
            self.refused.add(f"{request.method} {request.path}")
            return error_response(403, "with --url, nothing is sent that could change the server")
        self._client.sent += is_work
        data = await request.read()
        response, is_whole = await pass_on(self._client, request, data, "the server")
        if is_work:
            self.responses[f"{response.status // 100}xx" if is_whole else "5xx"] += 1
        return response
