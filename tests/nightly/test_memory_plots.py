"""Memory on the nightly page."""

import json
import re

from fixtures.soaks import LIMIT, MB, add_samples, soak

pytest_plugins = ["fixtures.reporting"]


def test_a_leak_and_a_healthy_soak_are_plotted_on_one_scale_each(nights, report):
    run = nights.add("0.32.0", soak(case="leaky", **LIMIT), soak(case="healthy", **LIMIT))
    add_samples(run / "case0", {("rank1", "memory"): lambda t: 5 * MB * t})
    add_samples(run / "case1")
    index = json.loads((run / "index.json").read_text())
    for listed, outcome in zip(index["attempts"], ("failed", "passed"), strict=True):
        listed["outcome"] = outcome
    (run / "index.json").write_text(json.dumps(index))

    failure, _, passed = report().page.read_text().partition('<section id="memory">')
    plot = r'<b>(rank\d)</b> <span>above 900 MB; (.*?)</span>.*?<polyline points="(.*?) "'
    leaky, flat = re.findall(plot, failure, re.DOTALL)
    assert leaky[:2] == ("rank1", "grew by 445 MB, 5.0 MB/s")
    heights = [float(dot.split(",")[1]) for dot in leaky[2].split()]
    assert (heights == sorted(heights, reverse=True), heights[0], heights[-1] < 10) == (1, 100, 1)
    assert (flat[1], {dot.split(",")[1] for dot in flat[2].split()}) == (
        "no lasting growth",
        {"100.0"},
    )
    assert "<code>healthy</code>" in passed
    assert [name for name, *_ in re.findall(plot, passed, re.DOTALL)] == ["rank0", "rank1"]
