"""A failure of one role in the night's report, in `diagnose` and in the Python API."""

import json
import urllib.request

import pytest

import harness
from fixtures.browser import chromium, find_chromium
from fixtures.roles import faulty, with_roles
from harness.cli.main import main
from harness.nightly.setting import traits_of

pytest_plugins = ["fixtures.reporting"]
pytestmark = [pytest.mark.usefixtures("_short_waits"), pytest.mark.slow]
LANES = [f"{server}-rank{n}" for server in ("prefill0", "decode0") for n in (0, 1)]


def test_the_report_names_the_server_and_has_lanes_for_each(bench, report, monkeypatch):
    monkeypatch.setenv("DOOR", "hunter2hunter2")
    prefill = {"parallel": {"dp": 2}, "env": {"MY_TOKEN": "${DOOR}"}}
    keys = with_roles(prefill, faulty("segfault:1:load", tp=2), router="vllm-router")
    attempt = bench.run(**keys)
    found = report()
    (failure,) = found.failures
    assert (failure["role"], failure["replica"], failure["rank"]) == ("decode", 0, 1)
    assert failure["rerun"].endswith("# set DOOR first")
    for words in ("in decode replica 0 on rank 1", "prefill (dp=2 tp=1 pp=1 ep=off) + decode"):
        assert words in found.markdown
    traits = set(traits_of(attempt.manifest))
    assert traits >= {"with prefill and decode", "through a router", "with DP", "with TP"}
    assert "on several nodes" not in traits

    assert main(["diagnose", str(attempt.folder), "--split", "split"]) == 1
    assert {file.stem for file in (bench.folder / "split").iterdir()} >= {*LANES, "router"}

    if not find_chromium():
        pytest.skip("there is no chromium on PATH")
    with chromium() as browser:
        page = browser.new_page()
        page.goto(found.page.as_uri())
        page.wait_for_selector(".logs.ready")
        shown = [pane.get_attribute("data-lane") for pane in page.locator(".pane:visible").all()]
        assert shown == ["decode0-rank1", "decode0-rank0", *LANES[:2]]
        labels = page.locator(".lane .name")
        assert labels.evaluate_all("all => all.every(one => one.scrollWidth <= one.clientWidth)")
        names = labels.all_inner_texts()
    ranks = [name for name in names if "-rank" in name][:4]
    assert ranks == [f"{a} {b}" for a, b in zip(LANES, ("DP0", "DP1", "TP0", "TP1"), strict=True)]


def test_a_programs_requests_take_both_steps_and_its_result_names_the_role(bench):
    bench.scenario(**with_roles("abort:0:shutdown"))
    served = harness.serve("case", vllm=f"python:{bench.double}", device="cpu")
    body = json.dumps({"prompt": list(range(40)), "max_tokens": 3}).encode()
    with pytest.raises(harness.NotPassed) as raised, served as server:
        urllib.request.urlopen(f"{server.url}/v1/completions", body).read()
    result = raised.value.result
    cause = result.root_cause
    assert (cause.kind, cause.role, cause.replica, cause.rank) == ("native-crash", "prefill", 0, 0)
    assert result.verdict["transfers"][0]["transferred"] == 252 + 40 + 4 * 16
