"""Which nights send a message, what it says, and that its URL stays a secret."""

import logging
import os
import sys

import pytest

from fixtures.nights import BOOM, OTHER, Try
from fixtures.webhook import TOKEN
from harness.cli.main import main
from harness.nightly.night_report import report_of
from harness.nightly.nights import tonight_and_before
from harness.nightly.notifying import VARIABLE, Notifier
from harness.nightly.slowdowns import SlowdownLimit
from harness.run.environment import forwarded_variables, masker_for

pytest_plugins = ["fixtures.reporting", "fixtures.webhook"]

OK, FAILS, BROKEN = Try(), Try(error=BOOM), Try(machine="no GPU answers")
KNOWN = {
    "known_failure": {
        "reason": "bug 1",
        "device": "cuda",
        "kind": "python-exception",
        "message": "router",
    }
}


@pytest.fixture
def told(nights, webhook):
    """Gives the labels of the changes that a report on the newest night sends."""

    def tell(night=None, is_shard=False, limit=None):
        news = report_of(*tonight_and_before(nights.results, [], night), max_slowdown=limit)
        Notifier(webhook.url).tell(news, nights.results, is_shard)
        return [line.partition(":")[0] for line in webhook.changes()]

    return tell


STORIES = {
    "a failure's life": [
        ([OK], []),
        ([FAILS], ["New failure"]),
        ([FAILS], []),
        ([Try(error=OTHER)], ["Fails in a new way"]),
        ([OK], ["Fixed"]),
        ([OK], []),
    ],
    "an error hides no failure, and repeats none": [
        ([FAILS], ["New failure"]),
        ([BROKEN], ["Incomplete", "Incomplete", "Error"]),
        ([BROKEN], []),
        ([FAILS], ["Runs again", "The night is complete again"]),
    ],
    "flaky until it is steady": [
        ([FAILS, OK], ["Flaky"]),
        ([OK], []),
        ([FAILS], []),
        ([FAILS], []),
        ([FAILS], ["Still failing"]),
    ],
    "known": [
        ([Try(error=BOOM, keys=KNOWN)], []),
        ([Try(keys=KNOWN)], ["Fixed"]),
    ],
    "skipped and gone": [
        ([OK, Try("b", BOOM, keys={"seed": 1})], ["New failure"]),
        ([OK], ["Gone while failing"]),
        ([Try(skip="too few GPUs"), Try("c", keys={"seed": 2})], ["Now skipped"]),
        ([Try(skip="too few GPUs"), Try("c", keys={"seed": 2})], []),
    ],
}


@pytest.mark.parametrize("story", STORIES)
def test_changes_are_sent_once_and_nothing_else_is(nights, told, story):
    for number, (tries, expected) in enumerate(STORIES[story]):
        nights.add(f"0.{20 + number}.0", *tries, night=f"n{number}")
        assert told() == expected, number
    assert told() == []
    assert told("n0") == []
    assert told() == []


def test_a_slowdown_is_sent_once_and_old_failures_are_no_news(nights, told):
    old = Try("old", BOOM, keys={"seed": 1})
    for _ in range(5):
        nights.add("0.20.0", OK, old)
    assert told() == []
    for expected in (["Slower"], []):
        nights.add("0.20.0", Try(startup=80), old)
        assert told() == expected


def test_a_lasting_slowdown_is_told_when_it_turns_red_and_when_it_ends(nights, told):
    for _ in range(5):
        nights.add("0.20.0", OK)
    said = []
    for startup in (80, 80, 80, 80, OK.startup):
        nights.add("0.20.0", Try(startup=startup))
        said.append(told(limit=SlowdownLimit(20)))
    assert said == [["Slower"], [], ["Too slow"], [], ["No longer too slow"]]


def test_a_shard_that_tells_of_last_night_keeps_its_slowdown(nights, told):
    for startup in [OK.startup] * 5 + [80] * 3:
        nights.add("0.20.0", Try(startup=startup))
    assert told(limit=SlowdownLimit(20)) == ["Too slow"]
    for night, expected in (("n1", []), ("n2", ["Incomplete"])):
        nights.add("0.20.0", Try(startup=80), shard=(1, 2), night=night)
        assert told(is_shard=True, limit=SlowdownLimit(20)) == expected


def test_shards_send_one_message_and_a_shard_that_never_ends_is_told_next_night(nights, told):
    second = Try("b", OTHER, keys={"seed": 1})
    nights.add("0.20.0", FAILS, shard=(1, 2), night="n1")
    assert told(is_shard=True) == []
    nights.add("0.20.0", second, shard=(2, 2), night="n1", hours=1)
    assert told(is_shard=True) == ["New failure", "New failure"]
    for night, expected in (("n2", []), ("n3", ["Incomplete", "Gone while failing"]), ("n4", [])):
        nights.add("0.20.0", FAILS, shard=(1, 2), night=night)
        assert told(is_shard=True) == expected


def test_a_failed_delivery_is_reported_keeps_the_verdict_and_is_sent_later(
    nights, report, webhook, monkeypatch, caplog
):
    def night(vllm, attempt, status):
        nights.add(vllm, attempt)
        webhook.status = status
        monkeypatch.setenv(VARIABLE, webhook.url)
        found = report()
        assert VARIABLE not in os.environ
        files = [file.read_text() for file in nights.results.parent.rglob("*.*") if file.is_file()]
        assert TOKEN not in "".join([*files, found.progress, caplog.text])
        return found

    caplog.set_level(logging.DEBUG)
    failed = night("0.20.0", FAILS, 500)
    assert (failed.code, "not delivered (HTTP 500)" in failed.progress) == (1, True)
    assert "not delivered" in failed.markdown
    fixed = night("0.21.0", OK, 404)
    assert (fixed.code, "2 changes was not delivered" in fixed.warnings[0]) == (0, True)
    assert night("0.21.0", OK, 200).warnings == []
    assert [line[:34] for line in webhook.changes()] == [
        "From 2026-03-02 02:00: Fixed: `moe",
        "From 2026-03-01 02:00: New failure",
    ]
    night("0.21.0", OK, 200)
    assert webhook.changes() == []


def test_a_redirect_is_no_delivery(nights, told, webhook):
    nights.add("0.20.0", FAILS)
    webhook.status = 302
    assert told() == []
    webhook.status = 200
    assert told() == ["From 2026-03-01 02"]


@pytest.mark.parametrize("blocked", ["notified.json", ".notified.json.lock", "report/summary.md"])
def test_a_file_that_cannot_be_written_holds_no_message_back(
    nights, webhook, monkeypatch, capsys, blocked
):
    nights.add("0.20.0", FAILS)
    (nights.results / blocked).mkdir(parents=True)
    monkeypatch.setenv(VARIABLE, webhook.url)
    assert main(["report", "--results", str(nights.results)]) != 0
    assert webhook.changes()[0].startswith("New failure")
    assert "Is a directory" in capsys.readouterr().err


def test_a_logs_text_reaches_slack_as_text(nights, webhook, monkeypatch):
    notifier = Notifier("https://hooks.slack.com/services/T1/B2/c3")
    monkeypatch.setattr(type(notifier._apprise[0]), "webhook_url", webhook.address)
    nights.add("0.20.0", Try("<@U1>", "ValueError: <!channel> @here `*a*` <http://x|y> &lt;"))
    notifier.tell(report_of(*tonight_and_before(nights.results, [], None)), nights.results)
    ((sent,),) = [message["attachments"] for message in webhook.received]
    assert sent["title"] == "vLLM nightly. Red: 1 new failure"
    assert not {*"<>@"} & {*sent["text"]}
    assert "'*a*'" in sent["text"].split("`")[3]
    assert "&amp;lt;" in sent["text"]


def test_a_long_message_is_cut_and_says_so(nights, webhook):
    errors = (f"{letter}Error: {'long ' * 60}" for letter in "ABCDEFGHIJKL")
    nights.add("0.20.0", *(Try(error[0], error) for error in errors))
    news = report_of(*tonight_and_before(nights.results, [], None))
    Notifier(webhook.url).tell(news, nights.results)
    *shown, last = webhook.changes()
    assert last == f"{12 - len(shown)} more changes; see the report"
    assert sum(map(len, shown)) < 3000


@pytest.mark.parametrize(
    "url",
    [TOKEN, f"https://127.0.0.1/{TOKEN}", f"slack://{TOKEN}", f"json://127.0.0.1/{TOKEN} x", None],
)
def test_a_wrong_url_or_a_missing_extra_is_told_before_the_night(bench, monkeypatch, capfd, url):
    bench.scenario()
    monkeypatch.setenv(VARIABLE, url or f"json://127.0.0.1/{TOKEN}")
    if url is None:
        monkeypatch.setitem(sys.modules, "apprise", None)
    assert main(["nightly"]) == 2
    said = "".join(capfd.readouterr())
    assert ("one URL that Apprise knows" if url else "`notify` extra") in said
    assert TOKEN not in said
    assert not (bench.folder / "results").exists()


def test_other_commands_neither_forward_nor_record_the_url(monkeypatch):
    monkeypatch.setenv(VARIABLE, url := f"json://127.0.0.1/{TOKEN}")
    assert VARIABLE not in forwarded_variables(os.environ)
    assert masker_for().text(f"it is {url}") == "it is [masked]"
