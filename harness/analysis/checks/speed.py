"""How fast each pattern was served, and whether that is within the scenario's limits."""

import math
from collections.abc import Iterator

from harness.analysis.checks.answers import empty_answers
from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun
from harness.core.kinds import Kind
from harness.core.recording.format import Event, EventKind, PatternDoneFields
from harness.core.response import lacks_tokens
from harness.core.verdict import LoadFigures


def load_figures(run: RecordedRun) -> dict[int, LoadFigures]:
    """Returns the figures of each of the scenario's patterns that ran to its end, by its index."""
    further = run.recording.first(EventKind.NEXT_LOAD)
    own = (done for done in _finished(run) if not further or done.time <= further.time)
    return {done.fields["pattern"]: _figures(run, done) for done in own}


def limit_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds latencies and throughputs outside the scenario's `limits`."""
    for done in _finished(run):
        figures, limits = _figures(run, done), run.loads[done.fields["pattern"]].limits
        for message in (
            _above("p99", "time to first token", figures.ttft_p99, limits.ttft),
            _above("p99", "inter-token latency", figures.itl_p99, limits.itl),
            _above("p99", "end-to-end latency", figures.e2e_p99, limits.e2e),
            _above("median", "time to first token", figures.ttft_p50, limits.ttft_p50),
            _above("median", "inter-token latency", figures.itl_p50, limits.itl_p50),
            _above("median", "end-to-end latency", figures.e2e_p50, limits.e2e_p50),
            _below(figures.throughput, limits.throughput),
        ):
            if message:
                yield Problem(Kind.TOO_SLOW, done.time, f"{figures.pattern}: {message}")


def _finished(run: RecordedRun) -> list[Event[PatternDoneFields]]:
    events = run.recording.all(EventKind.PATTERN_DONE)
    if not run.is_launch:  # a command's tokens may not be told from other clients'
        events = [done for done in events if not done.fields.get("lacks_counter")]
    return [done for done in events if done.fields.get("code", 0) == 0]


def _figures(run: RecordedRun, done: Event[PatternDoneFields]) -> LoadFigures:
    requests = run.requests_by_pattern[done.fields["pattern"]]
    is_in_doubt = any(lacks_tokens(request.fields) for request in requests)
    empty = set(map(id, empty_answers(run) if is_in_doubt else ()))
    firsts, gaps, wholes = [], [], []
    for answer in (request.fields for request in requests if id(request) not in empty):
        # Offline, a request has only the time of its whole batch.
        if run.entrypoint == "serve" and not (answer["error"] or answer["hung_up"]):
            wholes.append(answer["seconds"])
        if (first := answer["first_token_seconds"]) is None:
            continue
        firsts.append(first)
        last, tokens = answer["last_token_seconds"], answer["tokens"] or 0
        # Tokens that all came in one chunk show no time between them.
        if last is not None and tokens > 1 and answer["chunks"] > 1:
            gaps.append((last - first) / (tokens - 1))
    return LoadFigures(
        run.loads[done.fields["pattern"]].pattern,
        len(requests),
        done.fields["seconds"],
        round(done.fields["tokens"] / max(done.fields["seconds"], 1e-6), 3),
        *(
            _percentile(sorted(values), share)
            for values in (firsts, gaps, wholes)
            for share in (0.5, 0.99)
        ),
    )


def _percentile(ordered: list[float], share: float) -> float | None:
    return round(ordered[math.ceil(share * len(ordered)) - 1], 6) if ordered else None


def _above(which: str, what: str, seconds: float | None, limit: float | None) -> str | None:
    if limit is None or (seconds is not None and seconds <= limit):
        return None
    if seconds is None:
        return f"the {what} has a limit, but no request showed it"
    return f"the {which} {what} is {seconds * 1000:.1f} ms, above the limit of {limit * 1000:g} ms"


def _below(throughput: float, limit: float | None) -> str | None:
    if limit is None or throughput >= limit:
        return None
    return f"the throughput is {throughput:.1f} tokens/s, below the limit of {limit:g}"
