"""The client for a server that has run before, may have other clients, and may be several."""

import asyncio
import math
import secrets
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import aiohttp
from prometheus_client.samples import Sample

from harness.core.cache import digest
from harness.core.compat import markers
from harness.core.compat.versions import Feature, has
from harness.core.errors import MachineError
from harness.core.response import Response
from harness.core.server_url import ServerUrl
from harness.core.target import Target
from harness.core.text import shorten
from harness.run.load.client import Client
from harness.scenario.requests import Request

_QUICK = aiohttp.ClientTimeout(total=10)
_FIRST_READS = 6  # of /metrics, so that a balancer is likely to show another server
_POLL = 0.05
_STARTED = "process_start_time_seconds"  # absent with several API servers
_GAUGES = (markers.RUNNING_REQUESTS_METRIC, markers.WAITING_REQUESTS_METRIC)
_SEVERAL = "several servers answer at this URL, or one was restarted"


class ServedModel(NamedTuple):
    """One entry of /v1/models."""

    name: str
    root: str  # what vLLM was started with: a hub id or a folder
    is_adapter: bool
    context: int | None


@dataclass
class ServerFacts:
    """What a server says of itself before it gets any load."""

    models: list[ServedModel]
    version: str
    engines: list[int]  # the DP engines in its /metrics; none if that does not show them
    is_busy: bool


class ServerClient(Client):
    """Counts what it sends, and gives the server's counters as they have grown since `look`.

    Once /metrics turns out not to be that of one server, it gives no metrics any more.
    """

    def __init__(self, url: ServerUrl, api_key: str | None, tokens_metric: str) -> None:
        super().__init__(url.base, "", api_key)
        if url.login:
            self._session.headers["Authorization"] = f"Basic {url.basic_auth}"
        self.doubt: str | None = None  # why the counters say nothing about this run
        self.sent = 0  # requests, as vLLM counts them
        self.context: int | None = None
        self.longest_wait: float | None = None  # for an answer that is not streamed
        self._has_login, self._tokens_metric = bool(url.login), tokens_metric
        self._salt: str | None = None
        self._tokens = 0
        self._before: dict[object, float] = {}
        self._most: dict[object, float] = {}
        self._identity: set[object] | None = None

    async def look(self) -> ServerFacts:
        """Only reads. Raises MachineError unless the URL leads to a server's API."""
        models, version = await self._models(), await self._version()
        first = await self.samples("vllm:", markers.HTTP_RESPONSES) or []
        is_busy = any(sample.value for sample in first if sample.name in _GAUGES)
        self._before = {_key(s): s.value for s in first if s.name.endswith("_total")}
        if not any(sample.name == self._tokens_metric for sample in first):
            self.doubt = f"{self._url}/metrics does not give {self._tokens_metric}"
        for _ in range(_FIRST_READS):
            engines = sorted(await self.by_engine(self._tokens_metric))
        engines = [engine for engine in engines if engine >= 0]  # old releases name none
        if engines != [*range(len(engines))]:
            self.doubt = f"/metrics has only the DP engines {engines}, of a larger deployment"
        # Else an earlier run's prompts would come from the prefix cache, without a prefill.
        self._salt = secrets.token_hex(8) if has(version, Feature.CACHE_SALT) else None
        return ServerFacts(models, version, [] if self.doubt else engines, is_busy)

    async def mark_log(self, mark: str) -> None:
        """Makes a request that the server's access log shows with this mark."""
        with suppress(aiohttp.ClientError, OSError, TimeoutError):
            async with self._session.get(f"{self._url}/v1/models?{mark}", timeout=_QUICK):
                pass

    async def confirm_counters(self, patience: float) -> None:
        """Doubts counters that lack this client's own tokens, as one server's of several do."""
        deadline = time.monotonic() + patience
        while not self.doubt:
            counts = await self.by_engine(self._tokens_metric)
            if (counted := sum(counts.values())) >= self._tokens:
                return
            if time.monotonic() > deadline:
                lack = f"/metrics counts {counted} of this run's {self._tokens} tokens"
                cause = f"{lack}, as if other servers had answered"
                self.doubt = self.doubt or (cause if counts else "/metrics no longer answers")
            await asyncio.sleep(_POLL)

    async def longest_context(self) -> int | None:
        return self.context

    async def samples(self, *metrics: str) -> list[Sample] | None:
        if self.doubt:
            return None
        most = dict(self._most)  # only an answer that came before this question must be older
        samples = await super().samples(*metrics, self._tokens_metric, _STARTED)
        if samples is None:
            return None
        tokens = {_key(s): s.value for s in samples if s.name == self._tokens_metric}
        identity = {*tokens, *(s.value for s in samples if s.name == _STARTED)}
        self._identity = self._identity or identity
        if identity != self._identity or any(tokens[key] < most[key] for key in most):
            self.doubt = f"/metrics jumps from one reading to the next: {_SEVERAL}"
            return None
        self._most = {key: max(value, self._most.get(key, 0)) for key, value in tokens.items()}
        return [
            sample._replace(value=sample.value - self._before.get(_key(sample), 0))
            for sample in samples
            if sample.name.startswith(metrics) and math.isfinite(sample.value)
        ]

    async def complete(self, request: Request, on_progress: Callable[[], None]) -> Response:
        keys: dict[str, Any] = {}
        if self._salt and not request.pooling_api:
            keys["cache_salt"] = digest([request.body.get("cache_salt"), self._salt])
        if request.wants_logprobs:  # a launch has the flag of this name
            keys["return_tokens_as_token_ids"] = True
        self.sent += len(request.inputs) if request.pooling_api else 1
        try:
            # Other clients' tokens would pass for this request's progress for ever.
            async with asyncio.timeout(None if request.stream else self.longest_wait):
                asked = replace(request, body=request.body | keys)
                result = await super().complete(asked, on_progress)
        except TimeoutError:
            error = f"no answer came in {self.longest_wait:g} s"
            return Response(request.output_tokens, error=error, seconds=self.longest_wait or 0)
        self._tokens += 0 if result.error or result.hung_up else result.work
        return result

    async def _models(self) -> list[ServedModel]:
        url = f"{self._url}/v1/models"
        try:
            async with self._session.get(url, timeout=_QUICK, allow_redirects=False) as response:
                text = await response.text(errors="replace")
                if response.status != 200:
                    raise MachineError(f"{url} {self._refusal(response, text)}")
                listed = (await response.json(content_type=None))["data"]
            models = [_served_model(entry) for entry in listed]
        except (aiohttp.ClientError, OSError, TimeoutError) as error:
            is_certificates = isinstance(error, ssl.SSLCertVerificationError)
            fix = "; SSL_CERT_FILE names a CA of your own" if is_certificates else ""
            cause = str(error) or f"no answer in {_QUICK.total:g} s"
            raise MachineError(f"cannot reach {url}: {cause}{fix}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise MachineError(f"{url} gives no list of models, but {_quoted(text)}") from None
        if all(model.is_adapter for model in models):
            raise MachineError(f"{url} lists no model")
        return models

    def _refusal(self, response: aiohttp.ClientResponse, text: str) -> str:
        status = f"(HTTP {response.status})"
        if response.status in (401, 403):
            if self._has_login:
                return f"refuses the user and password in the URL {status}"
            cause = "refuses the API key" if self._has_key else "wants an API key"
            return f"{cause} {status}; give it in VLLM_API_KEY"
        if target := response.headers.get("Location"):
            return f"redirects to {shorten(target.partition('?')[0], 200)} {status}"
        return f"answers with HTTP {response.status}: {_quoted(text)}"

    async def _version(self) -> str:
        with suppress(aiohttp.ClientError, OSError, ValueError, LookupError, TypeError):
            async with self._session.get(f"{self._url}/version", timeout=_QUICK) as response:
                version = (await response.json())["version"]
            if isinstance(version, str) and version:
                return shorten(version, 80)
        return Target.UNKNOWN_VERSION


def _served_model(entry: dict[str, Any]) -> ServedModel:
    context = entry.get("max_model_len")
    return ServedModel(
        str(entry["id"]),
        str(entry.get("root") or entry["id"]),
        bool(entry.get("parent")),
        context if isinstance(context, int) else None,
    )


def _key(sample: Sample) -> object:
    return sample.name, *sorted(sample.labels.items())


def _quoted(text: str) -> str:
    return repr(shorten(" ".join(text.split()), 200))
