"""Load patterns: their keys, what they send and when, and how they are judged."""

import asyncio
import json
import sys
from itertools import islice, pairwise

import pytest

from harness.core.errors import UsageError
from harness.run.load.patterns import PatternContext, batches
from harness.run.load.sender import send_batch
from harness.scenario.cases import load_cases
from harness.scenario.load import KEYS_BY_PATTERN, Load
from harness.scenario.requests import Batch, Request
from tests.support import ALL_PASSED, cause, events, failed_checks

CLIENT = """
import json, os, sys, urllib.request
body = {"model": sys.argv[2], "prompt": "long enough to be load", "max_tokens": 3, "stream": True}
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
print(key)
url = sys.argv[1] + "/v1/completions"
urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), key)).read()
"""
RUN_CLIENT = {"command": [sys.executable, "-c", CLIENT, "{url}", "{model}"]}
REPLAY = [
    {"prompt": "the second of two", "max_tokens": 3, "at": 0.05},
    {"body": {"messages": [{"role": "user", "content": "hi"}], "max_completion_tokens": 2}},
]
EVERY_PATTERN = [
    {"pattern": "burst", "prompt_tokens": [9, 30], "output_tokens": [2, 9], "api": "chat"},
    {"pattern": "concurrency", "concurrency": 2, "stream": False},
    {"pattern": "poisson", "rate": 100, "sampling": {"temperature": 0.7}},
    {"pattern": "ramp", "rate": 100},
    {"pattern": "soak", "duration": 0.1, "concurrency": 2},
    {"pattern": "waves", "idle": 0.05},
    {"pattern": "one_rank", "dp_rank": 1},
    {"pattern": "sweep", "sizes": [1, 3]},
    {"pattern": "long_prompts"},
    {"pattern": "shared_prefix"},
    {"pattern": "disconnect"},
    {"pattern": "offload", "requests": 1, "prompt_tokens": 256},
    {"pattern": "replay", "file": "requests.jsonl"},
    RUN_CLIENT,
]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "scenarios").mkdir()
    (tmp_path / "scenarios/requests.jsonl").write_text("\n".join(map(json.dumps, REPLAY)))
    return tmp_path / "scenarios"


def planned(folder=None, seed="0", **keys):
    setting = PatternContext(seed, folder, engines=2, can_pin_engine=True, longest_context=1000)
    return [list(islice(b.requests, 5000)) for b in batches(Load(**keys), setting)]


class TestPatterns:
    @pytest.mark.parametrize("keys", EVERY_PATTERN[:-2], ids=lambda keys: keys["pattern"])
    def test_the_seed_decides_the_requests(self, keys):
        assert planned(**keys) == planned(**keys) != planned(seed="1", **keys)

    def test_lengths_cover_their_range(self):
        (requests,) = planned(requests=200, prompt_tokens=[3, 5], output_tokens=[1, 2])
        assert {len(request.body["prompt"]) for request in requests} == {3, 4, 5}
        assert {request.output_tokens for request in requests} == {1, 2}

    def test_poisson_has_its_rate_and_uneven_gaps(self):
        (requests,) = planned(pattern="poisson", rate=50, requests=2000)
        gaps = [later.at - earlier.at for earlier, later in pairwise(requests)]
        assert requests[-1].at == pytest.approx(40, rel=0.1)
        assert sum(gap > 1 / 50 for gap in gaps) / len(gaps) == pytest.approx(0.37, abs=0.04)

    def test_a_ramp_speeds_up_to_its_rate(self):
        (requests,) = planned(pattern="ramp", rate=20, requests=100)
        gaps = [later.at - earlier.at for earlier, later in pairwise(requests)]
        assert gaps == sorted(gaps, reverse=True)
        assert gaps[-1] == pytest.approx(1 / 20, rel=0.01)

    def test_a_sweep_gives_each_engine_each_size(self):
        sweep = planned(pattern="sweep", sizes=[1, 2])
        assert [[request.engine for request in batch] for batch in sweep] == [[0, 1], [0, 1, 0, 1]]

    def test_long_prompts_fill_the_context(self):
        (requests,) = planned(pattern="long_prompts", requests=4, output_tokens=200)
        assert [len(request.body["prompt"]) for request in requests] == [800, 700, 600, 500]

    def test_a_prefix_is_shared_and_the_rest_is_not(self):
        (first,), others = planned(pattern="shared_prefix", prefix_tokens=20)
        prompts = [tuple(request.body["prompt"]) for request in (first, *others)]
        assert (len({prompt[:20] for prompt in prompts}), len(set(prompts))) == (1, 8)

    def test_a_replay_goes_by_its_times(self, folder):
        (requests,) = planned(folder, pattern="replay", file="requests.jsonl")
        assert [(request.at, request.output_tokens) for request in requests] == [(0, 2), (0.05, 3)]


def test_concurrency_is_held_and_the_first_failure_ends_the_batch():
    at_once, seen = set(), []

    async def send(request):
        at_once.add(request.engine)
        seen.append(len(at_once))
        await asyncio.sleep(0.001)
        at_once.remove(request.engine)
        return request.engine != 20

    batch = Batch((Request({}, engine=number) for number in range(1000)), concurrency=3)
    assert not asyncio.run(send_batch(batch, send))
    assert (max(seen), len(seen) < 30) == (3, True)


class TestRuns:
    @pytest.mark.slow
    def test_every_pattern_in_one_sequence(self, bench, folder):
        args = {"api-key": "a-long-secret", "kv-offloading-size": 1}
        attempt = bench.run(load=EVERY_PATTERN, args=args)
        assert attempt.verdict.checks == ALL_PASSED
        figures = {load.pattern: load for load in attempt.verdict.load}
        assert list(figures) == list(KEYS_BY_PATTERN)
        counts = [figures[name].requests for name in ("waves", "sweep", "disconnect", "replay")]
        assert counts == [24, 8, 9, 2]
        assert all(load.throughput > 0 for load in figures.values())
        assert (figures["concurrency"].ttft_p99, figures["burst"].ttft_p99 > 0) == (None, True)
        assert sum(request["hung_up"] for request in events(attempt.folder, "request")) == 4
        assert "Bearer [masked]" in (attempt.folder / "load13.log").read_text()

    @pytest.mark.slow
    def test_a_pause_is_no_stall(self, bench):
        load = [{"pattern": "waves", "waves": 2, "idle": 1.5}]
        load += [
            {
                "command": [
                    sys.executable,
                    "-c",
                    f"import time; time.sleep(1.5){CLIENT}",
                    "{url}",
                    "{model}",
                ]
            }
        ]
        assert bench.run(load=load, timeouts={"stall": 1}).verdict.outcome == "passed"

    @pytest.mark.parametrize(
        ("fault", "load", "kind", "words"),
        [
            ("ignores-pin", {"pattern": "one_rank"}, "wrong-topology", "went to others"),
            ("short-output", {"stream": False}, "request-failed", "16 tokens got 15"),
            ("cut-stream", {"pattern": "disconnect"}, "request-failed", "without [DONE]"),
            ("http-500", {"pattern": "soak", "duration": "1h"}, "request-failed", "HTTP 500"),
            ("hang:0:load", {"stream": False}, "hang", "no token came"),
            ("stalled-stream", RUN_CLIENT, "hang", "with 1 request unfinished"),
            ("http-500", RUN_CLIENT, "request-failed", "exited with 1: urllib.error.HTTPError"),
            ("", {"command": ["true"]}, "request-failed", "generated nothing"),
            ("", {"command": ["sleep", 99], "timeout": 0.2}, "hang", "still running after 0.2 s"),
            ("", {"limits": {"ttft": "0.001ms"}}, "too-slow", "time to first token is"),
            ("", {"limits": {"throughput": 1e12}}, "too-slow", "below the limit"),
            (
                "",
                {"requests": 1, "prompt_tokens": 9, "output_tokens": [1, 2], "limits": {"itl": 9}},
                "too-slow",
                "no request showed it",
            ),
            ("slow-stream", {"output_tokens": 3, "limits": {"itl": "1ms"}}, "too-slow", "latency"),
        ],
    )
    @pytest.mark.slow
    def test_these_fail(self, bench, fault, load, kind, words):
        is_stall = kind == "hang" and fault
        attempt = bench.run(fault, load=load, timeouts={"stall": 1} if is_stall else {})
        assert (cause(attempt)[0], "load" in failed_checks(attempt)) == (kind, True)
        assert words in attempt.verdict.root_cause.message

    @pytest.mark.slow
    def test_limits_that_are_kept_pass(self, bench):
        load = {"limits": {"ttft": "1m", "itl": "1m", "throughput": 0.1}}
        assert bench.run(load=load).verdict.outcome == "passed"

    @pytest.mark.slow
    def test_a_crash_under_a_command_is_the_cause_and_the_command_is_ended(self, bench):
        script = (
            f"import subprocess as s; s.Popen(['sleep', '99'], env={{'DOUBLE_ID': '{bench.id}'}})"
        )
        load = {"command": [sys.executable, "-c", script + CLIENT, "{url}", "{model}"]}
        attempt = bench.run("segfault:0:load", load=load, parallel={})
        assert (cause(attempt)[:2], attempt.verdict.other_failures) == (("native-crash", 0), [])

    def test_a_missing_program_starts_nothing(self, bench):
        attempt = bench.run(load={"command": ["./no-such-client"]})
        assert (attempt.verdict.outcome, events(attempt.folder, "spawned")) == ("error", [])


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("load: {pattern: poison}", 2, "did you mean 'poisson'"),
        ("load:\n- {pattern: burst}\n- {pattern: soak}", 4, "soak needs `duration`"),
        ("load:\n- {}\n- pattern: ramp\n  rate: fast", 5, "load.rate"),
        ("load: {rate: 3}", 2, "burst takes no `rate`"),
        ("load: []", 2, "at least one"),
        ("load: {prompt_tokens: [9, 3]}", 2, "the shortest first"),
        ("load: {sampling: {n: 2}}", 2, "cannot set `n`"),
        ("load: {stream: no, limits: {ttft: 1s}}", 2, "remove those limits"),
        ("load:\n  limits:\n    tft: 1s", 4, "did you mean 'ttft'"),
        ("load: {command: python client.py}", 2, "list of words"),
        ("load: {pattern: one_rank}", 2, "raise parallel.dp"),
        ("parallel: {dp: 2}\nload: {pattern: one_rank, dp_rank: 2}", 3, "below parallel.dp"),
        ("load: {pattern: replay, file: none.jsonl}", 2, "cannot read"),
        ("load: [{}, {}]\nmatrix: {load.requests: [1, 2]}", 3, "ambiguous"),
    ],
)
def test_a_mistake_is_named(folder, text, line, words):
    (folder / "s.yaml").write_text(f"model: tiny-dense\n{text}")
    with pytest.raises(UsageError, match=f"s.yaml:{line}: .*{words}"):
        load_cases(folder / "s.yaml")


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("{", "not JSON"),
        ('{"text": "a"}', "`prompt` or `messages`"),
        ('{"prompt": "a", "at": "noon"}', "`at` must be"),
        ('{"prompt": "a", "max_tokens": 0}', "positive"),
        ('{"prompt": "a", "max_completion_tokens": 0}', "positive"),
        ('{"prompt": "a", "max_tokens": 1e9}', "up to 10,000,000"),
        ('{"prompt": "a", "at": 1790000000}', "since the replay's start"),
        ('{"prompt": "a", "Prompt": "b"}', "`prompt` is repeated"),
        ('{"prompt": "a", "messages": [{}]}', "not both"),
        ('{"messages": "a"}', "`messages` a list"),
        ('{"prompt": "a", "temperature": NaN}', "JSON has no NaN"),
        ('[{"prompt": "a"}]', "this is a JSON list"),
        ("# by hand", "no comments"),
        ('{"prompt": ["a", "b"]}', "give each prompt a line"),
    ],
)
def test_a_mistake_in_a_replay_file_has_its_line(folder, row, words):
    (folder / "r.jsonl").write_text(f'{{"prompt": "a"}}\r\n\r\n{row}', "utf-16")
    (folder / "s.yaml").write_text("model: tiny-dense\nload: {pattern: replay, file: r.jsonl}")
    with pytest.raises(UsageError, match=f"r.jsonl:3: .*{words}"):
        load_cases(folder / "s.yaml")


def test_every_resolved_pattern_loads_again():
    loads = [Load(**keys) for keys in EVERY_PATTERN]
    assert [Load(**load.model_dump(mode="json")) for load in loads] == loads
