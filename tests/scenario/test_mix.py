"""A mix of request kinds, and the checks on what comes back."""

import json
import shutil
from collections import Counter

import pytest

from fixtures.adapters import write_adapter
from harness.core.errors import CannotRunHere
from harness.core.response import Response
from harness.run.load.patterns import PatternContext, batches
from harness.run.requirements import require_setting
from harness.scenario.load import Load
from harness.scenario.schema import Scenario
from tests.support import ALL_PASSED, events, failed_checks, judge_again

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": "count", "parameters": SCHEMA}}, {"name": "nap"}]
MIX = [
    {"weight": 4},
    {"json_schema": SCHEMA},
    {"tools": TOOLS, "tool_choice": "count"},
    {"adapter": "sql"},
    {"image": True},
]


def run(bench, faults="", stall=60, **load):
    model = write_adapter(bench.folder / "weights", {"hidden_size": 8, "num_hidden_layers": 0}, 0)
    (model / "config.json").write_text("{}")
    args = {"enable-lora": True, "lora-modules": "sql=../weights"}
    args["speculative-config"] = {"method": "ngram"}
    loads = [{"requests": 8, "mix": MIX} | load] * 2
    return bench.run(faults, model="../weights", args=args, load=loads, timeouts={"stall": stall})


def test_kinds_are_dealt_by_weight_with_one_of_each_first(tmp_path):
    def requests(count):
        (batch,) = batches(Load(requests=count, mix=MIX), PatternContext("0", tmp_path))
        return batch.requests

    assert Counter(request.mix for request in requests(80)) == {0: 40, 1: 10, 2: 10, 3: 10, 4: 10}
    plain, shaped, tool, adapted, picture = requests(5)
    assert requests(5) == [plain, shaped, tool, adapted, picture]
    assert (plain.model, adapted.model, adapted.ignores_eos) == (None, "sql", True)
    assert (shaped.ignores_eos, shaped.output_tokens) == (False, 256)
    assert shaped.body["response_format"]["json_schema"]["schema"] == SCHEMA
    assert tool.body["tool_choice"] == {"type": "function", "function": {"name": "count"}}
    assert "data:image/png;base64,iVBOR" in str(picture.body["messages"])


def test_the_pieces_of_two_tool_calls_are_kept_apart():
    result = Response(1)
    for index, piece in ((0, {"name": "a"}), (1, {"name": "b"}), (0, {"arguments": "{}"})):
        result.add_answer({"delta": {"tool_calls": [{"index": index, "function": piece}]}})
    assert result.tool_calls == [{"name": "a", "arguments": "{}"}, {"name": "b", "arguments": ""}]


def _steps(chosen, **top):
    return [{"chosen": chosen, "logprob": top[chosen], "top": top}]


def _call(name, arguments):
    return {"tool_calls": [{"name": name, "arguments": arguments}]}


JSON, TOOL, DRAFTS = {"mix": 1}, {"mix": 2}, {"stage": "speculation"}
ADAPTER = {"control": 0, "engine": 1}
NEAR_TIE = [
    (ADAPTER | {"has_input": True}, {"logprobs": _steps("a", a=-0.7, b=-0.8)}),
    (ADAPTER | {"has_input": False}, {"logprobs": _steps("b", a=-0.8, b=-0.7)}),
]
# Which requests are changed, to what (None removes them), and what the verdict then says.
DAMAGE = [
    ([(JSON, {"text": '{"n": "1"}'})], "at $.n, '1' is not of type 'integer'"),
    ([(JSON, {"text": '{"n": 1} thanks'})], "is not JSON"),
    ([(JSON, {"text": '{"n": 1, "x": NaN}'})], "is not JSON"),
    ([(JSON, {"text": None})], "is not JSON"),
    ([(JSON, {"text": '{"n', "finish_reason": "length"})], "does not end"),
    ([(JSON, {"mix": 0})], "no request of kind 2"),
    ([(TOOL, {"tool_calls": None})], "no tool was called"),
    ([(TOOL, _call("nap", "{}"))], "'nap', not count"),
    ([(TOOL, _call("count", "{}"))], "'n' is a required property"),
    (
        NEAR_TIE,
        "the adapter sql has no effect, or reaches the base model's requests too; "
        "its answers on DP engine 1",
    ),
    ([(ADAPTER, None)], "only 8 of 16 controls"),
    ([(ADAPTER, {"logprobs": []})], "was not checked"),
    ([(ADAPTER, {"logprobs": _steps("a", a=None)})], "NaN"),
    ([({"control": 1}, {"logprobs": _steps("a", a=-0.1)})], "the picture has no effect"),
    (
        [(DRAFTS | {"engine": 1}, {"accepted": 0})],
        "accepted no token; 9 were drafted on DP engine 1",
    ),
    ([(DRAFTS, {"accepted": None})], "none of its counters"),
    ([(DRAFTS, None)], "was not checked"),
]


@pytest.mark.slow
def test_a_sound_mix_passes_and_every_flaw_in_its_recording_fails(bench):
    attempt = run(bench)
    assert attempt.verdict.checks == ALL_PASSED
    stages = Counter(request["stage"] for request in events(attempt.folder, "request"))
    assert (stages["load"], stages["control"], stages["speculation"]) == (16, 16 + 8, 2)
    copy = shutil.copytree(attempt.folder, bench.folder / "copy")
    for changes, expected in DAMAGE:
        rows = list(map(json.loads, (attempt.folder / "events.jsonl").read_text().splitlines()))
        for which, change in changes:
            hit = [row for row in rows if which.items() <= row.items()]
            rows = [row for row in rows if change or row not in hit]
            for row in hit:
                row |= change or {}
        (copy / "events.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        verdict = judge_again(copy)
        assert (verdict.outcome, verdict.checks["load"]) == ("failed", "failed"), expected
        assert expected in verdict.root_cause.message


@pytest.mark.slow
def test_a_control_that_takes_long_is_no_stall(bench):
    assert run(bench, "slow-answer", stall=1, mix=[{"adapter": "sql"}]).verdict.outcome == "passed"


@pytest.mark.slow
@pytest.mark.usefixtures("_short_waits")
def test_a_server_that_ignores_every_feature_fails_for_each(bench):
    attempt = run(bench, "ignores-schema no-call idle-adapter blind bad-drafts", stream=False)
    verdict = attempt.verdict
    assert failed_checks(attempt) == {"load"}
    assert {f.message.partition(";")[0] for f in (verdict.root_cause, *verdict.other_failures)} == {
        "JSON does not fit its schema",
        "no tool was called",
        "the adapter sql has no effect, or reaches the base model's requests too",
        "the picture has no effect",
        "speculation accepted no token",
    }


@pytest.mark.parametrize(
    ("kind", "stand_in", "reason"),
    [(MIX[1], "tiny-dense", "dummy weights"), (MIX[2], "c/d", "`tools` in its mix needs the real")],
)
def test_a_mix_that_cannot_be_checked_is_skipped(kind, stand_in, reason):
    scenario = Scenario(model="a/b", stand_in=stand_in, load={"mix": [kind]})
    with pytest.raises(CannotRunHere, match=reason):
        require_setting(scenario, scenario.stand_in, "cpu", share_gpu=False)
