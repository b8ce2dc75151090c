"""How `report` grows with the history, and how soon its page opens. See docs/benchmarks.md."""

import argparse
import json
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from statistics import median
from typing import NamedTuple

from fixtures.browser import chromium
from fixtures.nights import BOOM, FIRST_NIGHT, Nights, Try
from harness.analysis.reports.metric import Metric
from harness.nightly.night_report import usual_range
from harness.nightly.slowdowns import Watch

REPORT = [str(Path(sys.executable).with_name("vllm-harness")), "report", "--json", "--results"]
CASES, FAILING, MB = 100, 5, 10**6
EIGHT_RANKS = {"parallel": {"dp": 4, "tp": 2}}
_BYTES_A_STEP = 8 * 1.1 * 125  # of the made-up log: a line from each rank
_PAINTED = "new Promise(done => requestAnimationFrame(() => done()))"


class Run(NamedTuple):
    seconds: float
    megabytes: float
    news: dict


def main() -> None:
    parts = {
        "history": history,
        "page": page,
        "spread": spread,
        "green": green,
        "slowdown": slowdown,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    chosen = parser.parse_args().only
    for name in [chosen] if chosen else parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


def history(folder: Path) -> None:
    nights = Nights(folder / "patterns")
    good, bad = (
        nights.add("0.20.0", *(Try(f"c{n}", error, keys={"seed": n}) for n in range(CASES)))
        for error in (None, BOOM)
    )
    runs: dict[int, list[Run]] = {30: [], 300: []}
    for count in runs:
        write_nights(folder / str(count), count, good, bad)
    for _ in range(3):
        for count, measured in runs.items():
            measured.append(run := report(folder / str(count)))
            states = [case["state"] for case in run.news["cases"]]
            assert (run.news["earlier_nights"], len(states)) == (count - 1, CASES)
            assert states.count("new-failure") == FAILING
    seconds = {count: median(run.seconds for run in measured) for count, measured in runs.items()}
    for count, measured in runs.items():
        span = f"{min(r.seconds for r in measured):.1f} to {max(r.seconds for r in measured):.1f}"
        print(
            f"{count} nights of {CASES} cases: {seconds[count]:.1f} s ({span}), "
            f"{measured[0].megabytes:.0f} MB; only parsing their JSON: "
            f"{parsing_seconds(folder / str(count)):.1f} s"
        )
    print(f"10 times the history takes {seconds[300] / seconds[30]:.1f} times as long")


def write_nights(results: Path, count: int, good: Path, bad: Path) -> None:
    """Each night has a vLLM of its own, and other cases that fail."""
    index = json.loads((good / "index.json").read_text())
    for night in range(count):
        started = FIRST_NIGHT + timedelta(days=night)
        run, attempts = results / f"{started:%Y%m%d-%H%M%S}-0000", []
        for number, listed in enumerate(index["attempts"]):
            has_failed = (number + night * FAILING) % CASES < FAILING
            source = (bad if has_failed else good) / listed["folder"]
            manifest = shutil.copytree(source, run / listed["folder"]) / "manifest.json"
            manifest.write_text(manifest.read_text().replace('"0.20.0"', f'"0.20.{night}"'))
            attempts.append(listed | {"outcome": "failed" if has_failed else "passed"})
        times = dict.fromkeys(("started", "ended"), started.isoformat())
        (run / "index.json").write_text(json.dumps(index | times | {"attempts": attempts}))


def parsing_seconds(results: Path) -> float:
    began = time.perf_counter()
    for file in results.glob("*/*/*.json"):
        json.loads(file.read_bytes())
    return time.perf_counter() - began


def page(folder: Path) -> None:
    pages = []
    for megabytes in (0.1, 200):
        steps = math.ceil(megabytes * MB / _BYTES_A_STEP)
        nights = Nights(folder / str(megabytes))
        run = nights.add("0.20.0", Try(error=BOOM, keys=EIGHT_RANKS, chatter=steps))
        size, made = (run / "case0/combined.log").stat().st_size, report(nights.results)
        pages.append((size, made, nights.results / "report/report.html"))
    with chromium() as browser:
        for size, made, file in pages:
            opened, searched = zip(*(visit(browser, file) for _ in range(5)), strict=True)
            print(
                f"a log of {size / MB:.1f} MB: report takes {made.seconds:.1f} s and "
                f"{made.megabytes:.0f} MB; the page has {file.stat().st_size / MB:.2f} MB, opens "
                f"in {median(opened):.2f} s ({min(opened):.2f} to {max(opened):.2f}), and "
                f"answers a search in {median(searched):.2f} s"
            )


def visit(browser, file: Path) -> tuple[float, float]:
    """Until the root cause is painted in its rank's log, and then until a match is."""
    tab = browser.new_page()
    began = time.perf_counter()
    tab.goto(file.as_uri())
    assert BOOM in tab.inner_text('.pane[data-lane="rank7"] .row.root')
    tab.evaluate(_PAINTED)
    opened = time.perf_counter()
    tab.fill("input[type=search]", "chose no expert")
    tab.wait_for_selector("mark")
    tab.evaluate(_PAINTED)
    searched = time.perf_counter()
    tab.close()
    return opened - began, searched - opened


def spread(_: Path) -> None:
    """How often noise alone is reported, and how often a real change is."""
    dice, metric, tries = random.Random(0), Metric("throughput"), 20_000
    for noise in (0.02, 0.05):
        for count in (5, 20):
            reported = {1.0: 0, 1.5: 0}
            for _ in range(tries):
                *past, now = (dice.lognormvariate(5, noise) for _ in range(count + 1))
                low, high = usual_range(metric, past)
                for factor in reported:
                    reported[factor] += not low <= now / factor <= high
            print(
                f"noise of {noise:.0%}, {count} nights: {reported[1.0] / tries:.2%} false alarms; "
                f"1.5 times slower is seen in {reported[1.5] / tries:.0%}"
            )


def green(folder: Path) -> None:
    """A green page after 300 nights whose figures vary, without and with --max-slowdown."""
    nights, dice = Nights(folder / "patterns"), random.Random(0)

    def noisy(n: int) -> Try:
        startup, pace = (dice.lognormvariate(0, 0.03) for _ in range(2))
        return Try(f"c{n}", keys={"seed": n}, startup=40 * startup, pace=pace)

    patterns = [nights.add("0.20.0", *map(noisy, range(CASES))) for _ in range(13)]
    for night in range(300):
        started = FIRST_NIGHT + timedelta(days=night)
        run = folder / "results" / f"{started:%Y%m%d-%H%M%S}-0000"
        index = shutil.copytree(dice.choice(patterns), run, copy_function=os.link) / "index.json"
        times = dict.fromkeys(("started", "ended"), started.isoformat())
        fields = json.loads(index.read_text()) | times
        index.unlink()
        index.write_text(json.dumps(fields))
    for options in ((), ("--max-slowdown", "20%")):
        made = [report(folder / "results", *options, code=0) for _ in range(3)]
        print(
            f"300 green nights {' '.join(options)}: {median(r.seconds for r in made):.1f} s, "
            f"{made[0].megabytes:.0f} MB"
        )
    file, opened = folder / "results/report/report.html", []
    with chromium() as browser:
        for _ in range(5):
            tab, began = browser.new_page(), time.perf_counter()
            tab.goto(file.as_uri())
            tab.evaluate(_PAINTED)
            opened.append(time.perf_counter() - began)
            assert tab.locator(".speed svg").count() == 6 * CASES
            tab.close()
    print(f"the page has {file.stat().st_size / MB:.2f} MB, and opens in {median(opened):.2f} s")


def slowdown(_: Path) -> None:
    """How often --max-slowdown 20% is red by noise alone, and how often for a real slowdown."""
    dice, years, tries = random.Random(0), 2000, 1000

    def noise(size: float, kind: str) -> Iterator[float]:
        drift = 0.0
        while True:
            drift = 0.7 * drift + dice.gauss(0, size * math.sqrt(1 - 0.7**2))
            value = math.exp(drift if kind == "drifting" else dice.gauss(0, size))
            yield 100 * value * (2 if kind == "spikes" and dice.random() < 0.02 else 1)

    def reds(values: Iterator[float], factors: list[float]) -> list[bool]:
        watch, found = Watch(Metric("startup"), 20), []
        for factor in factors:
            watch.add(next(values) * factor)
            found.append(watch.nights_slow > 0)
        return found

    kinds = [(size, "independent") for size in (0.02, 0.05, 0.1, 0.2)]
    for size, kind in (*kinds, (0.05, "spikes"), (0.05, "drifting"), (0.1, "drifting")):
        alarms = sum(any(reds(noise(size, kind), [1] * 365)) for _ in range(years))
        line = f"{kind} noise of {size:.0%}: a false red in {alarms / years:.2%} of years"
        for factor in (1.3, 1.5, 2):
            after = [reds(noise(size, kind), [1] * 30 + [factor] * 100)[30:] for _ in range(tries)]
            third, week, last = (sum(red[n] for red in after) / tries for n in (2, 6, 99))
            line += f"; {factor} times: {third:.0%}, {week:.0%}, {last:.0%}"
        creep = [1] * 30 + [1.005**night for night in range(100)]
        caught = sum(reds(noise(size, kind), creep)[-1] for _ in range(tries)) / tries
        print(f"{line} on nights 3, 7 and 100; 0.5% a night: {caught:.0%} on night 100")


def report(results: Path, *options: str, code: int = 1) -> Run:
    with tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        child = subprocess.Popen(
            [*REPORT, results, *options], stdout=output, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
        assert os.waitstatus_to_exitcode(status) == code
        output.seek(0)
        return Run(seconds, usage.ru_maxrss * 1024 / MB, json.load(output))


if __name__ == "__main__":
    main()
