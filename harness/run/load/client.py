"""An OpenAI-style client that trusts nothing but tokens."""

import errno
import json
import math
import resource
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from types import TracebackType
from typing import Any, NamedTuple, Self

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from harness.backends.agent.supervisor.loopback import LOOPBACK
from harness.core.errors import MachineError
from harness.core.pooling import read_answer
from harness.core.response import Response
from harness.core.text import shorten
from harness.scenario.requests import Request

_QUICK = aiohttp.ClientTimeout(total=10)
_CHUNKS_WITHOUT_A_TOKEN = 2  # an echo of the prompt, and text that was held back until the end
_OUT_OF_SOCKETS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)
_NETWORK_ERRORS = (aiohttp.ClientError, OSError, TimeoutError)
_MALFORMED = (ValueError, TypeError, AttributeError, KeyError)


class Reply(NamedTuple):
    """One API server's answer to a call that controls it."""

    status: int  # 0 if the connection broke
    text: str

    @property
    def json(self) -> Any:
        """None if it is not JSON."""
        with suppress(ValueError):
            return json.loads(self.text)
        return None


class Client:
    """An HTTP client for one server, at a port of loopback or at a URL."""

    def __init__(self, where: int | str, model: str, api_key: str | None) -> None:
        self._url = where if isinstance(where, str) else f"http://{LOOPBACK}:{where}"
        self._model, self._has_key = model, bool(api_key)
        # A burst takes a socket for each request, and the usual soft limit is 1024.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._session = aiohttp.ClientSession(
            # No reuse: the server may close an idle connection just as a request goes out.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await self._session.close()

    async def served_models(self) -> list[str] | None:
        """Lists the server's models, or gives None while nothing answers."""
        try:
            async with self._session.get(f"{self._url}/v1/models", timeout=_QUICK) as response:
                if response.status in (401, 403):  # waiting would not help
                    cause = "refuses the API key" if self._has_key else "wants an API key"
                    raise MachineError(f"the server {cause}; give it as `api-key` under `args`")
                if response.status != 200:
                    return None
                return [model["id"] for model in (await response.json())["data"]]
        except (*_NETWORK_ERRORS, ValueError, KeyError, TypeError):
            return None

    async def longest_context(self) -> int | None:
        try:
            async with self._session.get(f"{self._url}/v1/models", timeout=_QUICK) as response:
                return int((await response.json())["data"][0]["max_model_len"])
        except (*_NETWORK_ERRORS, ValueError, LookupError, TypeError):
            return None

    async def by_engine(self, metric: str) -> dict[int, int]:
        """Sums a metric for each DP engine. Samples that name no engine are under -1."""
        values: dict[int, int] = {}
        try:
            for sample in await self.samples(metric) or ():
                engine = int(sample.labels.get("engine", -1))
                values[engine] = values.get(engine, 0) + int(sample.value)
        except ValueError:
            return {}
        return values

    async def samples(self, *metrics: str) -> list[Sample] | None:
        """Reads the samples of these metrics, or gives None if /metrics does not answer."""
        try:
            async with self._session.get(f"{self._url}/metrics", timeout=_QUICK) as response:
                response.raise_for_status()
                rows = (await response.text()).splitlines()
            text = "".join(f"{row}\n" for row in rows if row.startswith(metrics))
            return [s for family in text_string_to_metric_families(text) for s in family.samples]
        except (*_NETWORK_ERRORS, ValueError):
            return None

    async def call(
        self, method: str, path: str, *, params: dict[str, str] | None = None, json: Any = None
    ) -> list[Reply]:
        """Sends a call to every API server, and waits as long as it takes for their replies."""
        url = self._url + path
        try:
            async with self._session.request(method, url, params=params, json=json) as response:
                return [Reply(response.status, await response.text(errors="replace"))]
        except _NETWORK_ERRORS as error:
            return [Reply(0, f"the connection broke: {error or type(error).__name__}")]

    async def complete(self, request: Request, on_progress: Callable[[], None]) -> Response:
        """Sends one request. Whatever the server does wrong is in the response, not raised."""
        result = Response(asked=request.output_tokens, may_stop_early=not request.ignores_eos)
        result.prompt_ids = _prompt_ids(request)
        began = time.monotonic()
        before_text, first_text = 0, None
        owner: dict[str, object] = {}
        try:
            async with aclosing(self._chunks(request)) as chunks:
                async for chunk in chunks:
                    if request.pooling_api:
                        _absorb_pooled(chunk, request, request.pooling_api, result)
                        on_progress()
                        continue
                    has_output = _absorb(chunk, result)
                    _check_owner(chunk, owner, result)
                    if request.keeps_answer and chunk.get("choices"):
                        result.add_answer(chunk["choices"][0])
                    if not has_output:
                        continue
                    if request.wants_logprobs:
                        result.add_logprobs(chunk["choices"][0].get("logprobs"))
                    if request.stream:
                        result.note_token(time.monotonic() - began)
                        if not (result.received and result.received["text"]):
                            before_text += 1
                        elif first_text is None:
                            first_text = result.last_token_seconds
                    on_progress()
                    if result.chunks == request.hang_up_after and not result.finish_reason:
                        result.hung_up = True
                        break
        except _Refused as refusal:
            result.error = shorten(str(refusal), 500)
        except _NETWORK_ERRORS as error:
            result.error = _broken(error)
        except _MALFORMED as error:
            result.error = f"the answer is malformed: {error}"
        # With a chunk for every token after them, the empty ones at the start held none.
        if first_text is not None and result.chunks - before_text >= (result.tokens or math.inf):
            result.first_token_seconds = first_text
        text_chunks = result.received.pop("text_chunks", 0) if result.received else 0
        if result.tokens is not None and text_chunks > result.tokens + _CHUNKS_WITHOUT_A_TOKEN:
            claimed = f"its usage claims {result.tokens} tokens"
            result.note_flaw(f"a stream has {text_chunks} chunks with text, but {claimed}")
        if _defies_a_recount(request, result):
            result.received = None
        result.seconds = round(time.monotonic() - began, 6)
        return result

    async def answer(
        self, path: str, body: Mapping[str, Any], engine: int | None
    ) -> tuple[dict[str, Any], str | None]:
        """Gives the whole answer to a request that is not streamed, and why it failed if it did."""
        try:
            async with self._posted(path, body, engine) as response:
                answer = dict(await response.json(content_type=None))
            _absorb(answer, result := Response(asked=1))
        except _Refused as refusal:
            return {}, shorten(str(refusal), 500)
        except _NETWORK_ERRORS as error:
            return {}, _broken(error)
        except _MALFORMED as error:
            return {}, f"the answer is malformed: {error}"
        is_whole = result.finish_reason not in (None, "abort", "error")
        return answer, None if is_whole else f"its finish reason is {result.finish_reason}"

    def accepts(self, authorization: str | None) -> bool:
        """Whether another program's header has the key, which this client adds to its requests."""
        return self._session.headers.get("Authorization", authorization) == authorization

    def send(
        self, method: str, path: str, data: bytes, headers: Mapping[str, str]
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Passes another program's request on."""
        return self._session.request(method, self._url + path, data=data or None, headers=headers)

    @asynccontextmanager
    async def _posted(
        self, path: str, body: Mapping[str, Any], engine: int | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        pin = {} if engine is None else {"X-data-parallel-rank": str(engine)}
        async with self._session.post(self._url + path, json=body, headers=pin) as response:
            if response.status != 200:
                raise _Refused(f"HTTP {response.status}: {await response.text(errors='replace')}")
            yield response

    async def _chunks(self, request: Request) -> AsyncGenerator[Any, None]:
        """Yields the chunks of an answer. One that is not streamed is a single chunk."""
        body = {**request.body, "model": request.model or self._model, "stream": request.stream}
        if request.pooling_api:
            del body["stream"]
        elif request.stream:
            body["stream_options"] = {"include_usage": True}
        async with self._posted(request.path, body, request.engine) as response:
            if not request.stream:
                yield await response.json(content_type=None)
                return
            async with aclosing(_events(response)) as events:
                async for event in events:
                    if event != b"[DONE]":
                        yield json.loads(event)
                        continue
                    with suppress(*_NETWORK_ERRORS):  # the answer is whole, however the line ends
                        if more := await anext(events, None):
                            said = more.decode(errors="replace")
                            raise _Refused(f"the stream went on after [DONE]: {said}")
                    return
        raise _Refused("the stream ended without [DONE]")


class _Refused(Exception):
    """The server has answered with an error, or has broken the protocol."""


def _broken(error: Exception) -> str:
    if getattr(error, "errno", None) in _OUT_OF_SOCKETS:
        raise MachineError(f"this machine cannot open more connections: {error}") from error
    return f"the connection broke: {error or type(error).__name__}"


async def _events(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    rest = b""
    async for data in response.content.iter_any():
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield line[5:].strip()


def _defies_a_recount(request: Request, result: Response) -> bool:
    """Whether asking again would prove nothing, since reasoning is hidden or tokens are sampled."""
    is_sampled = request.ignores_eos and request.body.get("temperature") != 0
    has_text = bool(result.received and result.received["text"])
    return request.body.get("include_reasoning") is False or (is_sampled and has_text)


def _prompt_ids(request: Request) -> int | None:
    """Gives the prompt's length, if it is made of token ids that the server takes unchanged."""
    prompt = request.body.get("input" if request.pooling_api else "prompt")
    is_changed = any(request.body.get(key) for key in ("truncate_prompt_tokens", "prompt_embeds"))
    is_ids = isinstance(prompt, list) and all(isinstance(token, int) for token in prompt[:1])
    return len(prompt or ()) if is_ids and not is_changed else None


def _check_owner(chunk: Any, owner: dict[str, object], result: Response) -> None:
    """Notes a flaw if a chunk names another request or choice than the first chunk did."""
    index = chunk["choices"][0].get("index") if chunk.get("choices") else None
    for name, value in (("request id", chunk.get("id")), ("choice index", index)):
        if value is not None and owner.setdefault(name, value) != value:
            result.note_flaw(f"a stream has chunks with more than one {name}")


def _absorb_pooled(answer: Any, request: Request, api: str, result: Response) -> None:
    if "error" in answer or answer.get("object") == "error":
        raise _Refused(f"error under HTTP 200: {json.dumps(answer.get('error', answer))}")
    pooled, vectors = read_answer(answer, api, len(request.inputs))
    result.prompt_tokens = int(answer["usage"]["prompt_tokens"])
    if asked := request.body.get("dimensions"):
        pooled["asked_dimensions"] = asked
    result.pooled, result.vectors = pooled, vectors if request.keeps_answer else None


def _absorb(chunk: Any, result: Response) -> bool:
    """Adds a chunk to the response, and says whether it carried output."""
    # An error in mid-stream comes under HTTP 200, as one more event.
    if "error" in chunk or chunk.get("object") == "error":
        raise _Refused(f"error in mid-stream: {json.dumps(chunk.get('error', chunk))}")
    if usage := chunk.get("usage"):
        result.tokens = int(usage["completion_tokens"])
        if usage.get("prompt_tokens") is not None:
            result.prompt_tokens = int(usage["prompt_tokens"])
        if cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens"):
            result.cached_tokens = int(cached)
    if not chunk.get("choices"):
        return False
    choice, *others = chunk["choices"]
    if failed := {other.get("finish_reason") for other in others} & {"error", "abort"}:
        result.note_flaw(f"one choice of an answer has the finish reason {min(failed)}")
    result.add_finish(choice)
    delta = choice.get("delta") or {}
    if [key for key in delta if delta[key]] == ["role"] and not result.chunks:
        return False  # a chat opens with its role
    result.add_chunk(choice)
    # Chunked prefill can send empty chunks, so allow for those before calling a stream endless.
    if result.chunks > result.asked + 10_000:
        raise _Refused("the stream does not end")
    return True
