"""The offload pattern: prompts are sent, evicted from the GPU's KV cache, and sent again.

Filling the cache would take millions of tokens, and would push the prompts out of a smaller store
too. Resetting the prefix cache evicts them at once, and the store has to hold only two.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from harness.core.compat.markers import PROMPT_TOKEN_SOURCES_METRIC
from harness.core.compat.offloading import RESET_PREFIX_CACHE, is_most_of
from harness.core.compat.transfer import CACHED, COMPUTED, TRANSFERRED
from harness.core.recording.format import EventKind, RequestEvent, SendingFields
from harness.run.deployment import Deployment
from harness.run.load.polling import COUNTER_PATIENCE, poll
from harness.run.load.sender import send_batch
from harness.scenario.requests import Batch, Request

if TYPE_CHECKING:
    from harness.run.load.client import Client

# Seconds. A connector stores in the background, and holds the blocks until it is done.
_BEFORE_RESETS = (0.0, 0.1, 0.5, 1.0, 2.0, 4.0, 8.0)
_BEFORE_REPEATS = (0.0, 1.0, 4.0)


@dataclass
class _Prompt:
    """One prompt on one engine, and what came of each time that it was sent."""

    request: Request
    sendings: list[SendingFields] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return len(self.request.body["prompt"])

    @property
    def was_loaded(self) -> bool:
        return is_most_of(self.sendings[-1].get("loaded", 0), self.tokens)


@dataclass(frozen=True)
class Offloader:
    """Sends one offload pattern. A method's boolean says whether the run may go on."""

    deployment: Deployment
    client: Client
    pattern: int
    send: Callable[[Request], Awaitable[RequestEvent | None]]
    step_engines: Callable[[], Awaitable[bool]]
    stall: float

    async def run(self, by_engine: Sequence[Sequence[Request]]) -> bool:
        """Takes two prompts of each engine at a time, and ends at the first that is not loaded."""
        for start in range(0, len(by_engine[0]), 2):
            pairs = [[*map(_Prompt, own[start : start + 2])] for own in by_engine]
            # The second time shows what the GPU's own cache gives, and lets the stores proceed.
            if not await self._send_to_engines([2 * pair for pair in pairs]):
                return False
            missing, error = pairs, None
            for seconds in _BEFORE_REPEATS:
                await asyncio.sleep(seconds)
                may_go_on, error = await self._evict()
                if not may_go_on:
                    return False
                if error:
                    break
                # In reverse, or each might get its old blocks, in which its KV still lies.
                if not await self._send_to_engines([own[::-1] for own in missing]):
                    return False
                missing = [[one for one in own if not one.was_loaded] for own in missing]
                if not any(missing):
                    break
            self._record(pairs, error)
            if any(missing):
                break
        return True

    async def _evict(self) -> tuple[bool, str | None]:
        """Also gives the reason why the prefix cache was not reset, if it was not."""
        for seconds in _BEFORE_RESETS:
            await asyncio.sleep(seconds)
            # Only in a step does an engine learn that a store has ended.
            if seconds and not await self.step_engines():
                return False, None
            if (outcome := await self._reset()) is not False:
                return True, None if outcome is True else outcome
        return True, f"its blocks were still held after {sum(_BEFORE_RESETS):.0f} s"

    async def _reset(self) -> bool | str:
        """Says whether it worked, which older releases leave open, or else what went wrong."""
        try:
            async with asyncio.timeout(self.stall):
                (reply,) = await self.client.call("POST", RESET_PREFIX_CACHE)
        except TimeoutError:
            return f"{RESET_PREFIX_CACHE} gave no answer in {self.stall:g} s"
        if reply.status != 200:
            how = f"gave HTTP {reply.status}" if reply.status else f"failed: {reply.text}"
            return f"{RESET_PREFIX_CACHE} {how}"
        return bool(reply.json.get("success", True)) if isinstance(reply.json, dict) else True

    async def _send_to_engines(self, prompts: list[list[_Prompt]]) -> bool:
        """Each engine has one request at a time, so that its counters are about that one."""

        async def send_own(turn: Request) -> bool:
            engine = turn.engine or 0
            for prompt in prompts[engine]:
                if not await self._send(prompt, engine):
                    return False
            return True

        turns = [Request({}, engine=engine) for engine in range(len(prompts))]
        return await send_batch(Batch(turns), send_own)

    async def _send(self, prompt: _Prompt, engine: int) -> bool:
        before = await self._sources(engine)
        if not (answer := await self.send(prompt.request)):
            return False
        sending = SendingFields(number=answer.fields["number"])

        async def gains() -> dict[str, int]:
            """Gives nothing until the whole prompt is counted."""
            now = await self._sources(engine) or before
            own = {source: now[source] - before[source] for source in before}
            return own if sum(own.values()) >= prompt.tokens else {}

        is_counted = before and not answer.fields["error"]
        if is_counted and (counts := await poll(gains, bool, COUNTER_PATIENCE)):
            sending["cached"], sending["loaded"] = counts[CACHED], counts[TRANSFERRED]
        prompt.sendings.append(sending)
        return True

    async def _sources(self, engine: int) -> dict[str, int]:
        """Reads an engine's prompt tokens by source, or nothing unless it has all three."""
        counts = {
            sample.labels.get("source"): int(sample.value)
            for sample in await self.client.samples(PROMPT_TOKEN_SOURCES_METRIC) or ()
            if sample.labels.get("engine") == str(engine)
        }
        sources = (COMPUTED, CACHED, TRANSFERRED)
        return {source: counts[source] for source in sources} if {*sources} <= {*counts} else {}

    def _record(self, prompts: list[list[_Prompt]], error: str | None) -> None:
        for engine, own in enumerate(prompts):
            for prompt in own:
                self.deployment.record(
                    EventKind.REPEATED,
                    pattern=self.pattern,
                    engine=engine,
                    prompt_tokens=prompt.tokens,
                    before=prompt.sendings[:2],
                    after=prompt.sendings[2:],
                    reset_error=error,
                )
