"""What a night means for each case, given the nights before."""

import json

import pytest

from fixtures.nights import BOOM, OTHER, Try
from harness.analysis.reports.metric import Metric
from harness.nightly.night_report import usual_range

pytest_plugins = ["fixtures.reporting"]

KNOWN = {"kind": "python-exception", "message": "no expert", "device": "cuda", "reason": "ours"}
TRIES = {
    "P": Try(),
    "F": Try(error=BOOM),
    "G": Try(error=OTHER),
    "K": Try(error=BOOM, keys={"known_failure": KNOWN}),
    "S": Try(skip="needs 2 GPUs, and this machine shows 1"),
    "E": Try(machine="the disk is full"),
}


def play(nights, outcomes):
    """A word is a night: its attempts, and the minor number of its vLLM."""
    for word in outcomes.split():
        attempts = [TRIES[letter] for letter in word[:-1]]
        nights.add(f"0.2{word[-1]}.0", *attempts, Try("steady", keys={"seed": 1}))


@pytest.mark.parametrize(
    ("outcomes", "state", "code", "since", "last_good", "rate"),
    [
        ("P0", "passed", 0, None, None, None),
        ("F0", "new-failure", 1, 0, None, None),
        ("P0 F1", "new-failure", 1, 1, 0, None),
        ("P0 F1 E2 S2 F3", "still-failing", 1, 1, 0, None),
        ("P0 F1 G2", "new-failure", 1, 2, 0, None),
        ("P0 F1 P2", "fixed", 0, 1, None, None),
        ("F1 F1 P1", "fixed", 0, 1, None, None),
        ("F1 P2 P2", "passed", 0, None, None, None),
        ("P0 FP1", "flaky", 1, 1, 0, (1, 3)),
        ("P1 F1 P1", "flaky", 0, 1, None, (1, 3)),
        ("F1 P2 F3", "new-failure", 1, 3, 2, None),
        ("F1 P2 F3 P4 F5", "flaky", 1, 5, 4, (3, 5)),
        ("F1 P0 F1 P0 F1", "new-failure", 1, 1, 0, None),
        ("FP1 F2 F3 F4", "still-failing", 1, 1, None, None),
        ("FP1 F2 F3 F4 P5", "fixed", 0, 1, None, None),
        ("P0 F1 K2", "known-failure", 0, 1, 0, None),
        ("K1 F2", "still-failing", 1, 1, None, None),
        ("KP1", "known-failure", 0, 1, None, (1, 2)),
        ("KG1", "new-failure", 1, 1, None, None),
        ("S0 S1", "not-run", 0, None, None, None),
        ("P0 S1 S2", "not-run", 1, None, None, None),
        ("P0 E1", "not-run", 3, None, None, None),
        ("EP0", "passed", 0, None, None, None),
        ("PE0", "passed", 3, None, None, None),
        ("FE0", "new-failure", 1, 0, None, None),
    ],
)
def test_a_sequence_of_nights(nights, report, outcomes, state, code, since, last_good, rate):
    play(nights, outcomes)
    found = report()
    (case,) = (case for case in found.cases if case["case"] == "moe")
    minors = [night and int(night["version"][3]) for night in (case["since"], case["last_good"])]
    assert (case["state"], found.code, *minors) == (state, code, since, last_good)
    assert (case["rate"] and (case["rate"]["failures"], case["rate"]["runs"])) == rate


@pytest.mark.parametrize(
    ("other", "what"),
    [
        (Try(device="cpu"), "device and hardware"),
        (Try(gpu="NVIDIA L4"), "hardware"),
        (Try(manifest={"share_gpu": True}), "hardware"),
        (Try(manifest={"model": {"name": "tiny-moe"}}), "model"),
        (Try(keys={"args": {"max-num-seqs": 1}}), "scenario"),
    ],
)
def test_a_pass_in_another_setting_vouches_for_nothing(nights, report, other, what):
    nights.add("0.20.0", Try(error=BOOM))
    nights.add("0.21.0", other)
    (case,) = report().cases
    assert (case["state"], case["notes"][0].endswith(f"another {what}")) == ("passed", True)
    nights.add("0.22.0", Try(error=BOOM))
    (case,) = report().cases
    assert (case["state"], case["last_good"]) == ("still-failing", None)


def test_history_outlives_a_new_name_commentary_keys_and_signatures(nights, report):
    old = nights.add("0.20.0", Try("old", BOOM)) / "case0"
    manifest = json.loads((old / "manifest.json").read_text())
    del manifest["scenario"]["placeholder_prompt"]
    (old / "manifest.json").write_text(json.dumps(manifest))
    verdict = (old / "verdict.json").read_text()
    (old / "verdict.json").write_text(verdict.replace('"signature": "1:', '"signature": "0:x'))
    keys = {"description": "Reworded.", "tags": ["nightly"]}
    nights.add("0.21.0", Try("new", BOOM, keys=keys, manifest={"driver": "590.1"}))
    assert report().states == {"new": "still-failing"}
    nights.add("0.21.0", Try("new", OTHER))
    assert report().states == {"new": "new-failure"}


def test_a_checkout_that_passes_again_is_fixed_though_its_version_is_the_same(nights, report):
    for error in (BOOM, None):
        nights.add("python:/src/bin/python", Try(error=error, target={"version": "0.21.0"}))
    assert report().states == {"moe": "fixed"}


def test_a_new_skip_stays_red_until_requires_acknowledges_it(nights, report):
    acknowledged = Try(skip="requires vLLM <0.21", keys={"requires": {"versions": "<0.21"}})
    codes = []
    for attempt in (Try(), acknowledged, acknowledged):
        nights.add("0.21.0", attempt, Try("steady"))
        codes.append(report().code)
    assert codes == [0, 1, 0]


def test_a_night_that_fell_back_to_the_cpu_is_red(nights, report):
    nights.add("0.20.0", Try(), Try("steady"))
    nights.add("0.20.0", Try(skip="needs graphs", device="cpu"), Try("steady", device="cpu"))
    found = report()
    assert (found.code, "Ran before, and is now skipped" in found.markdown) == (1, True)


def test_a_release_and_a_nightly_in_one_night_each_have_their_own_past(nights, report):
    for night in "ab":
        nights.add("0.20.0", Try(), night=night)
        nightly = Try(error=BOOM, target={"version": f"0.21.1.dev1+g{night * 9}"})
        nights.add("nightly", nightly, night=night, hours=1)
    assert [case["state"] for case in report().cases] == ["still-failing", "passed"]


def test_one_signature_is_one_entry_that_says_what_its_cases_share(nights, report):
    def case(name, error=None, mode="eager", **parallel):
        return Try(name, error, keys={"parallel": parallel, "mode": mode})

    nights.add(
        "0.21.0",
        *(case("a", BOOM, dp=2, ep=True), case("b", BOOM, "graph", dp=2, tp=2, ep=True)),
        *(case("c", OTHER, "graph", tp=2), case("d", OTHER, "graph", tp=4)),
        *(case("e", dp=2), case("f", tp=2), case("g", mode="graph")),
    )
    found = report()
    assert [(entry["cases"], entry["shared"]) for entry in found.failures] == [
        (["a", "b"], ["with EP"]),
        (["c", "d"], ["with TP", "with CUDA graphs"]),
    ]
    assert "all with EP, unlike the 3 cases that passed" in found.markdown


def test_a_new_failure_names_what_else_changed_and_how_to_run_it_again(nights, report):
    image = {"image_digest": "vllm/vllm-openai@sha256:ab12", "additions": ["ray==2.9"]}
    model = {"name": "tiny-moe", "stands_in_for": "team/moe"}
    launch = {"runtime": "docker", "share_gpu": True, "model": model}
    target = image | {"version": "0.21.1.dev1+g1234567"}
    nights.add("nightly", Try("moe[a b]", manifest=launch, target=target))
    nights.add("nightly", Try("moe[a b]", BOOM, manifest=launch | {"driver": "590"}, target=target))
    found = report()
    assert "driver 580.65 → 590" in found.markdown
    assert "the same vLLM passed before" in found.markdown
    assert found.failures[0]["rerun"] == (
        "vllm-harness run 'moe[a b]' --vllm image:vllm/vllm-openai@sha256:ab12 --device cuda "
        "--runtime docker --tiny --share-gpu --with ray==2.9"
    )


def test_speed_is_judged_by_each_cases_own_spread(nights, report):
    for calm, wild in zip((40, 41, 39, 40.5, 39.5), (40, 60, 25, 50, 30), strict=True):
        assert report().speed == []
        nights.add("0.20.0", Try("calm", startup=calm), Try("wild", startup=wild, keys={"seed": 1}))
    nights.add(
        "0.21.0", Try("calm", startup=60, pace=0.5), Try("wild", startup=60, keys={"seed": 1})
    )
    found = report()
    shifts = {(shift["case"], shift["figure"]): shift["worse"] for shift in found.speed}
    faster = ("throughput", "ttft_p50", "ttft_p99", "itl_p50", "itl_p99", "e2e_p50", "e2e_p99")
    assert shifts == {("calm", "startup"): True} | {("calm", name): False for name in faster}
    assert (found.speed[0]["value"], found.speed[0]["median"], found.code) == (60, 40, 0)


def test_one_odd_night_does_not_widen_the_usual_range():
    assert usual_range(Metric("startup"), [40] * 9 + [400]) == pytest.approx((40 / 1.1, 44))


def test_compare_knows_only_its_two_runs(nights, report):
    first = nights.add("0.20.0", Try("a"), Try("b", OTHER), Try("c", keys={"seed": 1}), Try("d"))
    nights.add("0.21.0", Try("a", BOOM))
    last = nights.add("0.22.0", Try("a", BOOM), Try("b"), Try("c", keys={"seed": 1}, startup=80))
    found = report(first, last, command="compare")
    assert (found.states["a"], found.states["b"], found.code) == ("new-failure", "fixed", 1)
    assert [(shift["case"], shift["figure"]) for shift in found.speed] == [("c", "startup")]
    assert "1 run, so no spread is known" in found.markdown
    assert found.states["d"] == "not-run"
    assert report(last, first, command="compare").states["a"] == "fixed"
