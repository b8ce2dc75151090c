"""A wait's plain lines, and the live view on a terminal."""

import sys

import pytest

from fixtures.terminal import Terminal
from harness.core import downloads
from harness.core.waiting import Wait


def lines(steps, seconds, **keywords):
    """The lines, by second, of a wait whose step changes at the given seconds."""
    now, said = 0, {}
    wait = Wait(clock=lambda: now, **keywords)
    for now in range(seconds + 1):
        if now in steps:
            wait.update(*steps[now])
        if line := wait.next_line():
            said[now] = line.strip()
    return said


def test_a_step_that_lasts_gets_a_line_and_then_a_heartbeat():
    steps = {0: ["loading"], 10: ["brief"], 12: ["capturing", "1%"], 20: ["capturing", "9%"]}
    assert lines(steps, 80) == {
        5: "loading, 5 s",
        15: "capturing, 3 s (1%)",
        45: "capturing, 33 s (9%)",
        75: "capturing, 63 s (9%)",
    }


def test_steps_that_keep_changing_neither_flood_nor_silence_a_log():
    assert list(lines({second: [f"step {second}"] for second in range(99)}, 99)) == [30, 60, 90]


def test_a_day_in_a_queue_is_never_silent_for_over_five_minutes():
    times = list(lines({0: ["queueing"]}, 86_400, is_announced=True))
    assert (times[0], times[-1] - times[-2], len(times) < 330) == (30, 300, True)


def test_a_step_without_a_name_says_nothing():
    assert lines({}, 100) == {}


def test_a_dry_run_shows_no_wait(monkeypatch):
    shown = []
    monkeypatch.setattr(Wait, "_keep_showing", lambda wait: shown.append(wait))
    with downloads.only_noted(), Wait("probing"):
        pass
    with Wait("probing") as real:
        pass
    assert shown == [real]


PROGRAM = r"""
import os, signal, sys
from harness.core import live_view, waiting
from harness.core.text import label_progress, progress

waiting._FIRST_ROW = waiting._BRIEF_STEP = waiting._BETWEEN_LINES = 0
live_view._SILENCE_OF_THE_DEAD = 1
with live_view.live_view():
    live_view.show_rows("table", "a table\n[red]of \x1b[2J\x07two rows")
    children = []
    for name in "ab":
        if not (pid := os.fork()):
            label_progress(name)
            with waiting.Wait("compiling"):
                progress("  began")
                signal.pause()
        children.append(pid)
    for child in children:
        sys.stdin.readline()
        os.kill(child, signal.SIGKILL)
        print("one is over")
    sys.stdin.readline()
"""


@pytest.mark.slow
@pytest.mark.parametrize("shell", ['"$@"', '"$@" | cat'])
def test_children_share_one_view_and_leave_only_their_lines(shell):
    with Terminal(["sh", "-c", shell, "sh", sys.executable, "-c", PROGRAM]) as terminal:
        table = r"a table\n\[red\]of \\x07two rows"
        terminal.wait_for(rf"began\n{table}\n  a: compiling, \d+ s\n  b: compiling, \d+ s$")
        terminal.press_enter()
        terminal.wait_for(rf"began\none is over\n{table}\n  b: compiling, \d+ s$")
        terminal.press_enter()
        terminal.press_enter()
        assert terminal.finish() == 0
    assert sorted(terminal.screen.split("\n")) == ["  a: began", "  b: began", *["one is over"] * 2]


@pytest.mark.slow
@pytest.mark.parametrize("variables", [{"CI": "true"}, {"TERM": "dumb"}])
def test_a_terminal_that_nobody_watches_gets_plain_lines(variables):
    with Terminal([sys.executable, "-c", PROGRAM], **variables) as terminal:
        terminal.wait_for("a: compiling")
        terminal.wait_for("b: compiling")
        for _ in range(3):
            terminal.press_enter()
        assert terminal.finish() == 0
    assert b"\x1b" not in terminal.received
