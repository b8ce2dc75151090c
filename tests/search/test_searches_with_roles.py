"""Shrinking, exploring, bisecting and comparing cases with roles or several API servers."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from fixtures.bundles import add_packages_for_roles, make_environment
from fixtures.roles import faulty, own_router, with_roles
from harness.analysis.checks.causes import signature
from harness.analysis.checks.problem import Problem
from harness.core.kinds import Kind
from harness.run.session import Session
from harness.scenario.cases import load_cases
from harness.scenario.schema import Scenario
from harness.scenario.writing import as_yaml, keys_of, valid_scenario, with_stand_in
from harness.search.compare.launch import measured
from harness.search.explore.roles import as_requests_meet_it, set_ups_of, with_set_up
from harness.search.subjects import CaseSubject
from tests.search.test_shrink import _nothing_to_fetch, shrunk  # noqa: F401
from tests.support import events

pytestmark = pytest.mark.usefixtures("_short_waits")
LARGE = with_roles(
    {"parallel": {"tp": 1}, "replicas": 2, "args": {"only-prefill": 1}},
    {"parallel": {"dp": 2, "load_balancing": "external"}, "replicas": 3, "args": {"mine": 1}},
    parallel={"tp": 2},
    args={"common": 1},
    router="vllm-router",
)


@pytest.fixture
def shrink(shrunk):  # noqa: F811
    return shrunk


def versions(bench, *numbers):
    folders = (add_packages_for_roles(make_environment(bench.folder / n, n)) for n in numbers)
    return [f"python:{folder}" for folder in folders]


def test_a_role_that_takes_something_back_is_written_as_it_was_read(bench):
    keys = LARGE | {"roles": LARGE["roles"] | {"prefill": {"parallel": {"tp": 1}}}}
    keys["roles"]["prefill"] |= {"args": {"common": None}}
    (case,) = load_cases(file := bench.scenario(**keys))
    file.write_text(as_yaml(keys_of(case.scenario)))
    assert load_cases(file)[0].scenario.replicas == case.scenario.replicas
    assert case.scenario.of_role("prefill").parallel.tp == 1


def test_a_stand_in_loses_the_real_models_flags_in_each_role():
    keys = with_roles({"args": {"quantization": "fp8"}}, {"args": {"quantization": "fp8", "a": 1}})
    roles = with_stand_in(keys, {"name": "tiny-moe"})["roles"]
    assert roles == {"prefill": {}, "decode": {"args": {"a": 1}}}


@pytest.mark.parametrize(
    ("plain", "others"),
    [
        ("HTTP 500", ["in the decode step: HTTP 500", "through the router: HTTP 500"]),
        ("launcher0 exited", ["decode1-launcher0 exited", "prefill0-restarted-launcher0 exited"]),
    ],
)
def test_a_bug_keeps_its_signature_in_every_server(plain, others):
    assert len({signature(Problem(Kind.HANG, 0, text)) for text in (plain, *others)}) == 1


class TestShrink:
    def test_one_plain_server_comes_first(self, shrink):
        roles = LARGE["roles"] | {"decode": {"parallel": {"dp": 2}, "args": {"mine": 1}}}
        keys = LARGE | {"roles": roles, "fault": {"kill": "decode", "rank": 1}}
        found = shrink(lambda s: "mine" in s.replicas[-1].scenario.args, **keys)
        first = next(one for one in found.tried if one != found.tried[0])
        assert (first.roles, first.router, first.fault.kill, first.parallel.dp) == (
            None,
            None,
            1,
            2,
        )
        assert (found.smallest.roles, found.smallest.args) == (None, {"mine": 1})

    def test_the_prefiller_is_tried_alone_too(self, shrink):
        found = shrink(lambda s: "only-prefill" in s.replicas[0].scenario.args, **LARGE)
        assert (found.smallest.roles, found.smallest.args) == (None, {"only-prefill": 1})

    def test_each_role_keeps_only_what_the_bug_needs(self, shrink):
        def shows(scenario):
            if not scenario.roles or scenario.roles.decode.replicas < 2:
                return False
            prefill, decode = map(scenario.of_role, ("prefill", "decode"))
            return decode.parallel.tp == 2 and "common" in prefill.args

        found = shrink(shows, **LARGE)
        keys = keys_of(found.smallest)
        assert keys["roles"] == {
            "prefill": {"args": {"common": 1}},
            "decode": {"replicas": 2, "parallel": {"tp": 2}},
        }
        assert not keys.keys() & {"router", "parallel", "args", "env"}
        needs = {"as one plain server", "with 1 decoder", "with TP 1 in decode"}
        assert set(found.changes) >= needs | {"without --common in prefill"}

    def test_a_smaller_size_keeps_the_load_balancing(self, shrink):
        parallel = {"dp": 4, "tp": 2, "load_balancing": "external"}
        found = shrink(lambda s: s.parallel.load_balancing == "external", parallel=parallel)
        assert keys_of(found.smallest)["parallel"] == {"dp": 2, "load_balancing": "external"}
        assert found.changes == ["with internal load balancing"]

    def test_a_roles_secret_is_not_written_out(self, shrink):
        keys = with_roles({"env": {"MY_TOKEN": "hunter2hunter2"}})
        found = shrink(lambda s: bool(s.roles and "MY_TOKEN" in s.of_role("prefill").env), **keys)
        assert found.smallest.roles.prefill.env == {"MY_TOKEN": "${PREFILL_MY_TOKEN}"}

    @pytest.mark.slow
    def test_a_crash_behind_a_router_shows_in_one_server(self, bench, on_double):
        load = {"requests": 1, "prompt_tokens": 1, "output_tokens": 1}
        keys = with_roles(decode="exception:0", router="vllm-router", load=load)
        found = on_double("shrink", bench.scenario(**keys), "--max-runs", 3)
        assert "as one plain server" in found.needless
        assert load_cases(Path(found.file))[0].scenario.roles is None


class TestExplore:
    def test_a_set_up_varies_one_role_and_keeps_the_rest(self, tmp_path):
        scenario = Scenario.model_validate(LARGE | {"model": "tiny-moe"})
        drawn = set_ups_of(scenario, "cpu", has_experts=False, seed="0")
        valid = [
            (one, changed)
            for one in drawn
            if (changed := valid_scenario(with_set_up(keys_of(scenario), one), tmp_path))
        ]
        assert {one.role for one, _ in valid} == {"prefill", "decode"}
        for one, changed in valid:
            other = "decode" if one.role == "prefill" else "prefill"
            assert changed.of_role(one.role).parallel.topology == one.topology
            assert changed.of_role(other) == scenario.of_role(other)
            assert changed.of_role("decode").parallel.load_balancing == "external"
            assert (len(changed.replicas), changed.router) == (5, "vllm-router")

    def test_requests_fit_both_roles(self):
        keys = with_roles({"args": {"max-model-len": 100}}, {"replicas": 2}, model="tiny-moe")
        met = as_requests_meet_it(Scenario.model_validate(keys))
        assert (met.flags["max-model-len"], met.parallel.dp) == (100, 2)

    @pytest.mark.slow
    def test_a_failure_is_saved_with_its_roles(self, bench, on_double):
        file = bench.scenario(**with_roles("exception:0:first-request"))
        found = on_double("explore", file, "--max-launches", 1, "--sequences", 2)
        (failure,) = found.failures
        assert (failure["replays"], "in prefill replica 0" in failure["error"]) == (True, True)
        assert load_cases(Path(failure["file"]))[0].scenario.roles


def test_a_search_starts_over_when_the_router_has_changed(bench):
    (case,) = load_cases(bench.scenario(**with_roles(router=own_router(bench.folder))))
    before = CaseSubject(case).identity()
    (bench.folder / "scenarios/proxy.py").write_text("")
    assert CaseSubject(case).identity() != before


@pytest.mark.slow
def test_a_bisection_gives_every_servers_command(bench, bisect):
    targets = versions(bench, "0.31.0", "0.32.0")
    decode = faulty("exception:0:load@0.32.0")
    decode["env"]["MY_TOKEN"] = "hunter2hunter2"
    bench.scenario(**with_roles(decode=decode, router="vllm-router"))
    found = bisect("case", "--versions", ",".join(targets), "--confidence", "0.6")
    assert found.first_bad == targets[1]
    for words in ("# prefill0\n", "# decode0\n", "# router\npython -m", "vllm serve tiny-moe"):
        assert words in found.markdown
    assert ("kv_consumer" in found.markdown, "hunter2" in found.markdown) == (True, False)


@pytest.mark.slow
def test_kept_servers_show_the_transfers_of_each_load(bench):
    (case,) = load_cases(bench.scenario(**with_roles()))
    attempt = Session(bench.settings()).run(replace(case, further_loads=(case.scenario.load,) * 2))
    assert attempt.verdict.outcome == "passed"
    assert [e["over"] for e in events(attempt.folder, "transfers")] == ["pairs", *["load"] * 3]


def test_a_roles_flags_can_rule_out_a_comparison_of_outputs(bench):
    keys = with_roles(decode={"args": {"max-logprobs": 0}}, model="a/b")
    (case,) = load_cases(bench.scenario(**keys))
    assert "--max-logprobs" in measured(case, "cuda", tiny=False).without_outputs


@pytest.mark.slow
def test_a_comparison_has_outputs_speed_and_each_roles_back_ends(bench, ask):
    old, new = versions(bench, "0.31.0", "0.32.0")
    (model := bench.folder / "model").mkdir()
    (model / "config.json").write_text("{}")
    (model / "model.safetensors").write_text("")
    bench.scenario(**with_roles("flashinfer@0.32.0", model=str(model)))
    found = ask("run", "case", "--vllm", old, "--vllm", new, "--device", "cpu", "--max-launches", 2)
    rows = {row["name"]: row for row in found.comparison["cases"][0]["rows"]}
    judged = [rows[name]["judgement"] for name in ("attention", "prefill.attention", "outputs")]
    assert judged == ["same", "changed", "same"], json.dumps(rows)
    assert {"startup", "throughput"} <= rows.keys()
