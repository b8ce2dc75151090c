"""Making a lasting slowdown red."""

from xml.etree import ElementTree

import pytest

from fixtures.nights import BOOM, Try
from harness.analysis.reports.metric import Metric
from harness.nightly.slowdowns import Watch

pytest_plugins = ["fixtures.reporting"]


def reds(values, name="startup"):
    """The numbers of the red nights."""
    watch = Watch(Metric(name), 20)
    return [n for n, value in enumerate(values) if watch.add(value) or watch.nights_slow]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([40] * 5 + [400, 40, 400, 400, 40], []),
        ([40] * 5 + [47] * 50, []),
        ([40] * 5 + [50] * 300, range(7, 305)),
        ([40] * 5 + [50, 50, 50, 46, 50, 40, 50], [7, 8, 9]),
        ([40] * 5 + [80, 80, 80, 46], [7]),
        ([80] * 5 + [40] * 60 + [60] * 3, [67]),
        ([40] * 30 + [45] * 70 + [50] * 3, [102]),
        ([40, 20, 60, 30, 50] * 4 + [60] * 3, []),
        ([1] * 5 + [1.9] * 5, []),
        ([40] * 4 + [80] * 3, []),
    ],
    ids=[
        "odd nights",
        "within the limit",
        "never the baseline",
        "a lucky night, and a fix",
        "a fix to within the limit",
        "a gain that is lost",
        "small steps",
        "noise",
        "under a second",
        "no baseline",
    ],
)
def test_which_nights_are_red(values, expected):
    assert reds(values) == list(expected)


def test_less_throughput_is_slower():
    assert reds([100] * 5 + [80] * 3, "throughput") == [7]
    assert reds([100] * 5 + [150] * 3, "throughput") == []


def test_a_slowdown_is_red_everywhere_until_it_is_accepted(nights, report):
    for version, startup in [("0.20.0", 40)] * 5 + [("0.21.0", 60)] * 2:
        nights.add(version, Try(startup=startup))
    nights.add("0.21.0", Try(error=BOOM))
    nights.add("0.21.0", Try(startup=60))
    assert report().code == 0
    found = report("--max-slowdown", "20%")
    (case,) = found.cases
    assert (found.code, case["state"], case["red"]) == (1, "too-slow", True)
    assert (case["last_good"]["version"], case["since"]["version"]) == ("0.20.0", "0.21.0")
    assert case["notes"] == ["Apart from its speed, it is flaky"]
    assert case["slowdowns"] == [
        {"figure": "startup", "load": None, "value": 60, "baseline": pytest.approx(40), "nights": 3}
    ]
    words = "startup time has been slow for 3 nights, and is 60.0 s against 40.0 s (+50%)"
    failures = ElementTree.fromstring(found.junit).iter("failure")
    assert [failure.get("message") for failure in failures] == [words]
    for text in (found.markdown, found.page.read_text()):
        assert all(part in text for part in ("Red: 1 too slow", words, "20%@2026-03-06"))

    assert report("--max-slowdown", "20%@2026-03-05").code == 1
    assert report("--max-slowdown", "20%@2026-03-06").code == 0
    for startup in (60, 60, 90, 90, 90):
        nights.add("0.22.0", Try(startup=startup))
    assert "90.0 s against 60.0 s" in report("--max-slowdown", "20%@2026-03-06").markdown


@pytest.mark.parametrize("text", ["", "0.2", "0%", "-5%", "nan%", "20%@", "20%@9999-01-01"])
def test_a_wrong_limit_is_refused(report, text):
    found = report(f"--max-slowdown={text}")
    assert (found.code, "--max-slowdown: " in found.progress) == (2, True)
