"""The reports as they are read: rendered Markdown, parsed XML, and the page in Chromium."""

import os
import re
import sys
from argparse import ArgumentParser
from html import unescape
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from fixtures.browser import chromium, find_chromium
from fixtures.nights import BOOM, Try
from harness.cli import arguments
from harness.nightly.changes import State
from harness.nightly.culprits import Culprit
from harness.nightly.formats import page as page_module
from tests.support import REPOSITORY, execute

pytest_plugins = ["fixtures.reporting"]

MARKUP = "</script><img src=x onerror=alert(1)> ]]> ``` | [a](b) @all {{7*7}} www.a.b"
HOSTILE = f"{MARKUP} \x00\x1b[31m\u202e\udcff"
WIDE = {"parallel": {"dp": 2, "tp": 2}}


def hostile_nights(nights):
    keys, manifest = {"args": {"chat-template": MARKUP}}, {"driver": MARKUP}
    names = [f"{letter}[{MARKUP}]" for letter in "abcd"]
    nights.add("0.20.0", *(Try(name, keys=keys) for name in names[:3]), Try("plain"))
    failing = (Try(n, f"ValueError: {HOSTILE}", keys=keys, manifest=manifest) for n in names[:2])
    others = Try(names[2], skip=HOSTILE), Try(names[3], machine=HOSTILE), Try("plain")
    nights.add(f"image:{MARKUP}", *failing, *others, night=MARKUP)


def test_text_stays_text_in_markdown_and_xml(nights, report):
    hostile_nights(nights)
    found = report()
    html = MarkdownIt("commonmark").enable("table").render(found.markdown)
    tags = {"h2", "h3", "p", "ul", "li", "strong", "code", "pre", "table", "thead", "tbody"}
    assert set(re.findall(r"<(\w+)", html)) == tags | {"tr", "th", "td"}
    outside_code = re.sub(r"<code.*?</code>", "", html, flags=re.DOTALL)
    assert not re.search("@all|www|onerror", outside_code)
    assert not re.search("[\x00\x1b\u202e]", found.markdown + found.page.read_text())
    messages = [e.get("message") for e in ElementTree.fromstring(found.junit).iter("failure")]
    assert [MARKUP in message for message in messages] == [True] * 3


def test_every_option_state_and_field_is_on_its_page(nights, report):
    arguments.add_report_and_compare(parser := ArgumentParser(add_help=False), ArgumentParser())
    first = nights.add("0.20.0", Try(), Try("slow"))
    last = nights.add("0.21.0", Try(error=BOOM), Try("slow", startup=99))
    found = report(first, last, command="compare")
    words = vars(found).keys() - {"code", "progress", "markdown", "page", "junit", "states"}
    words |= {*found.cases[0], *found.cases[0]["since"], *found.failures[0], *found.speed[0]}
    words |= {*re.findall(r"\[(-[\w-]+)", parser.format_usage()), *State, *Culprit.model_fields}
    text = (REPOSITORY / "docs/nightly.md").read_text()
    assert [word for word in words if not re.search(f"`{word}[` ]", text)] == []


def test_a_green_page_has_each_figure_over_the_nights(nights, report):
    for startup in (40, None, 50, 60):
        nights.add("0.20.0", Try(startup=startup) if startup else Try(skip="no GPU"))
    found = report()
    cells = re.findall(r'data-figure="(.*?)"(.*?)</td>', found.page.read_text())
    names = ["startup time", "throughput", "median TTFT", "p99 TTFT", "median ITL", "p99 ITL"]
    names += ["median E2E latency", "p99 E2E latency"]
    assert (found.code, [name for name, _ in cells]) == (0, names)
    startup = cells[0][1]
    assert re.findall(">([^<]+)<", startup) == ["60.0 s", "40.0 s to 60.0 s"]
    assert re.findall(' d="(.*?)"', startup) == ["M0 100 0 100M2 45 2 45 3 0", "M3 0h0"]
    assert "<b>32.0 tokens/s</b>" in cells[1][1]


def printed(found):
    """The heading and the text of the one command on the page."""
    (part,) = re.findall(r'class="printed" open>(.*?)</details>', found.page.read_text(), re.DOTALL)
    heading, text = re.search("<b>(.*?)</b>.*<pre>(.*)</pre>", part, re.DOTALL).groups()
    assert "<" not in text
    return heading, unescape(text)


@pytest.mark.parametrize(("code", "ending"), [(2, "exited with 2"), (None, "did not finish")])
def test_a_failed_commands_output_is_masked_bounded_text(nights, report, code, ending):
    lines = ["first", *["x" * 99] * 20_000, "Authorization: Bearer Zq01abcdef", "1%\r9%", HOSTILE]
    nights.add("0.20.0", Try(client=(code, "\n".join(lines).encode(errors="surrogateescape"))))
    heading, text = printed(report())
    assert heading == f"The load&#39;s command {ending}"
    assert (text[:6], "bytes left out" in text, len(text) < 51_000) == ("first\n", True, True)
    assert f"Bearer [masked]\n9%\n{MARKUP} \\x00" in text


@pytest.mark.slow
@pytest.mark.parametrize("title", ["The script", "The load&#39;s command"])
def test_a_real_script_and_a_real_client_show_their_output(bench, report, monkeypatch, title):
    monkeypatch.setenv("MY_TOKEN", "a-long-secret")
    (bench.folder / "mine.py").write_text("print('<b> a-long-secret'); print('bye'); exit(3)")
    if title == "The script":
        bench.scenario(script=[str(bench.folder / "mine.py")], load=None, parallel={})
    else:
        bench.scenario(load={"command": [sys.executable, str(bench.folder / "mine.py")]})
    assert execute(*bench.command("run", "case")).returncode == 1
    assert printed(report()) == (f"{title} exited with 3", "<b> [masked]\nbye")


@pytest.fixture(scope="class")
def browser():
    """While it lives, its event loop keeps this process from running a case itself."""
    if not find_chromium():
        assert not os.environ.get("REQUIRE_CHROMIUM"), "there is no chromium on PATH"
        pytest.skip("there is no chromium on PATH")
    with chromium() as context:
        yield context


@pytest.fixture
def visit(browser, report):
    """Opens tonight's page, which must neither complain nor ask for anything."""
    page, trouble = browser.new_page(), []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda what: trouble.append(what))
    page.on("request", lambda r: r.url.endswith("/report.html") or trouble.append(r.url))
    page.set_default_timeout(10_000)

    def open_page():
        page.goto(report().page.as_uri())
        page.wait_for_selector(".logs.ready")
        return page

    yield open_page
    page.close()
    assert trouble == []


def in_view(page, lane):
    """The rows that a reader can see in a pane."""
    return page.locator(f'.pane[data-lane="{lane}"] .window').first.evaluate(
        """pane => [...pane.querySelectorAll('.row')].filter(row => {
            const [inner, outer] = [row.getBoundingClientRect(), pane.getBoundingClientRect()];
            return inner.top >= outer.top && inner.bottom <= outer.bottom && inner.height;
        }).map(row => row.textContent).join('\\n')"""
    )


@pytest.mark.slow
@pytest.mark.xdist_group("chromium")
class TestInChromium:
    def test_the_page_leads_from_the_grid_to_the_rank_and_its_log(self, nights, visit):
        for version in ("0.20.0", "0.20.0", "0.21.0"):
            error = BOOM if version == "0.21.0" else None
            nights.add(version, *(Try(n, error, keys=WIDE, chatter=200) for n in "ab"), Try("c"))
        page = visit()
        assert page.inner_text("h1") == "Red: 2 new failures, 1 passed"
        assert page.locator(".grid .version").all_inner_texts() == ["0.20.0", "0.21.0"]
        cells = page.locator(".grid tbody tr").first.locator("td")
        assert [cells.first.locator(".passed").count(), cells.locator(".failed").count()] == [2, 1]

        timeline, ranks = page.locator(".timeline").first, [f"rank{n}" for n in range(4)]
        lanes = timeline.locator("[data-lane]").evaluate_all("all => all.map(e => e.dataset.lane)")
        assert lanes == [*ranks, "engine0", "engine1", "api-server0", "requests"]
        blamed = timeline.locator("[data-lane]:has(.mark.cause)")
        assert blamed.get_attribute("data-lane") == "rank3"
        boxes = [page.locator(f'.pane[data-lane="{rank}"]').bounding_box() for rank in ranks]
        assert (len({box["y"] for box in boxes}), len({box["x"] for box in boxes})) == (1, 4)
        assert BOOM in in_view(page, "rank3")
        assert "step 199:" in in_view(page, "rank0")
        assert page.locator("#case-1 .plot", has_text="first token").locator(".bad").count() == 2

        search = page.locator("#case-1 input[type=search]")
        search.fill("STEP 150:")
        assert [in_view(page, rank).count("\n") for rank in ranks] == [0] * 4
        assert page.locator("mark").all_inner_texts() == ["step 150:"] * 4
        page.locator('.pane[data-lane="rank1"] .row').click()
        assert all("step 149:" in in_view(page, rank) for rank in ranks)
        search.fill("(.*")
        assert page.locator(".row").count() == 0
        timeline.locator('[data-lane="rank0"] .track').click(position={"x": 5, "y": 5})
        assert "world_size=4 rank=2" in in_view(page, "rank2")
        page.click("#case-1 .back")
        assert BOOM in in_view(page, "rank3")
        page.check("#case-1 .whole input")
        assert "(Worker_DP1_TP1 pid=103) ERROR" in in_view(page, "rank3")

        page.click('.grid a:text-is("b")')
        page.wait_for_selector("#case-2 .logs.ready")
        assert page.inner_text("#case-2 .command pre").startswith(
            "vllm-harness run b --vllm 0.21.0"
        )
        page.set_viewport_size({"width": 420, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 420

    def test_text_stays_text(self, nights, visit):
        hostile_nights(nights)
        page = visit()
        assert (page.locator("img").count(), page.locator("script:not([type])").count()) == (0, 1)
        assert MARKUP in page.inner_text(".entry > .cause")
        page.locator("#case-1 input[type=search]").fill("<img")
        assert MARKUP in in_view(page, "rank1")
        assert page.locator("img").count() == 0

    def test_a_long_log_keeps_its_cause_and_says_what_it_left_out(self, nights, visit, monkeypatch):
        monkeypatch.setattr(page_module, "_LOGS_OF_A_CASE", 50_000)
        run = nights.add("0.21.0", Try(error=BOOM, chatter=2000))
        total = (run / "case0/combined.log").read_bytes().count(b"\n")
        page = visit()
        assert f"of {total:,} lines" in page.inner_text(".case .notice")
        assert BOOM in in_view(page, "rank1")
        assert "step 1999:" in in_view(page, "rank0")
        page.locator('.pane[data-lane="rank0"] .window').evaluate("pane => pane.scrollTop = 500")
        page.wait_for_selector('.pane[data-lane="rank0"] .gap')

    def test_a_hang_has_no_line_and_still_a_place(self, bench, visit):
        bench.scenario("hang:1:load", timeouts={"stall": 0.5, "shutdown": 0.5})
        assert execute(*bench.command("run", "case")).returncode == 1
        page = visit()
        assert page.inner_text(".entry > .cause").startswith("hang")
        assert page.locator(".timeline").first.locator(".mark.cause").count() == 1
        assert all(in_view(page, rank) for rank in ("rank0", "rank1"))
