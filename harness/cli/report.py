"""vllm-harness report, and vllm-harness compare"""

from argparse import Namespace
from pathlib import Path

from harness.cli import common
from harness.core.errors import UsageError
from harness.core.recording.format import JUNIT, write_atomically
from harness.core.text import counted, progress
from harness.nightly.culprits import recall
from harness.nightly.formats.machine import merged_junit, report_json
from harness.nightly.formats.page import Page
from harness.nightly.formats.summary import summary_markdown
from harness.nightly.night_report import NightReport, report_of
from harness.nightly.nights import Night, as_nights, night_in, tonight_and_before
from harness.nightly.notifying import Notifier
from harness.nightly.pruning import prune
from harness.nightly.runs import is_run, runs_in
from harness.nightly.slowdowns import SlowdownLimit
from harness.run.interrupts import signals_interrupt
from harness.scenario.project import Project
from harness.scenario.values import seconds
from harness.search.bisect.candidates import Repository

FILES = (_SUMMARY := "summary.md", JUNIT, _PAGE := "report.html")


def report(options: Namespace) -> int:
    check(options)
    return report_night(options, Notifier.from_environment())


def check(options: Namespace) -> None:
    """Refuses options that cannot work. A night calls this before it takes any GPU."""
    _budget(options)
    _repo(options)
    _slowdown_limit(options)
    if options.night_id == "":
        raise UsageError("--night has an empty value")
    if is_run(results := common.settings(options).results):
        raise UsageError(f"{results} is one run; --results takes the folder that holds the runs")


def report_night(options: Namespace, notifier: Notifier | None, is_shard: bool = False) -> int:
    project, settings = common.project(), common.settings(options)
    results, budget, repo = settings.results, _budget(options), _repo(options)
    out = out_folder(options.out or results / "report")
    nights = tonight_and_before(results, list(map(Path, options.runs)), options.night_id)
    news = report_of(*nights, max_slowdown=_slowdown_limit(options))
    for entry in news.groups:
        alike = (change for change in entry.changes if change.state is entry.state)
        recalled = filter(None, (recall(results, change) for change in alike))
        entry.culprit = max(recalled, key=lambda found: bool(found.first_bad), default=None)
    page = Page(news, project)
    try:
        _write(news, page, project, out)  # before any search, in case the job is killed during one
        if budget and news.groups:
            from harness.nightly.bisecting import Searcher  # slow to import

            with signals_interrupt():
                Searcher(project, settings, repo).search(news.groups, budget)
    finally:
        if notifier:  # after the search, so that the one message names the culprits
            notifier.tell(news, results, is_shard)
        if notifier or (budget and news.groups):
            _write(news, page, project, out)
    _show(news, project, options, out)
    if options.prune:
        pruned = prune(news, results)
        progress(f"Pruned {counted(pruned.recordings, 'recording')}: {pruned.bytes / 1e6:.1f} MB")
    return news.exit_code


def report_no_run(options: Namespace, notifier: Notifier | None, cause: str | None) -> None:
    """Reports on a night whose run never began. An earlier try with its id does not stand in."""
    project, results = common.project(), common.settings(options).results
    news = report_of(Night([]), as_nights(runs_in(results)), max_slowdown=_slowdown_limit(options))
    if cause:
        news.problems.append(f"The run could not start: {cause}")
    if notifier:
        notifier.tell(news, results)
    _write(news, Page(news, project), project, options.out)
    _show(news, project, options, options.out)


def compare(options: Namespace) -> int:
    project = common.project()
    earlier, later = night_in(Path(options.earlier)), night_in(Path(options.later))
    if damaged := next((run for run in earlier.runs if run.damage), None):
        raise UsageError(f"the index of {damaged.folder} cannot be read: {damaged.damage}")
    out = out_folder(options.out) if options.out else None
    news = report_of(later, [earlier], is_pair=True)
    if out:
        _write(news, Page(news, project), project, out)
    _show(news, project, options, out)
    return news.exit_code


def _budget(options: Namespace) -> float | None:
    try:
        return None if options.bisect is None else seconds(options.bisect)
    except ValueError as error:
        raise UsageError(f"--bisect: {error}") from None


def _slowdown_limit(options: Namespace) -> SlowdownLimit | None:
    return None if options.max_slowdown is None else SlowdownLimit.parse(options.max_slowdown)


def _repo(options: Namespace) -> Path | None:
    if options.repo is None:
        return None
    if options.bisect is None:
        raise UsageError("--repo needs --bisect")
    return Repository(Path(options.repo).expanduser()).folder


def out_folder(name: str | Path) -> Path:
    folder = Path(name).absolute()
    if is_run(folder):
        raise UsageError(f"--out {folder} is a run's folder, whose junit.xml would be lost")
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--out {folder} is a file; name a folder")
    return folder


def _write(news: NightReport, page: Page, project: Project, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    write_atomically(out / _SUMMARY, summary_markdown(news, project))
    write_atomically(out / JUNIT, merged_junit(news))
    write_atomically(out / _PAGE, page.html())


def _show(news: NightReport, project: Project, options: Namespace, out: Path | None) -> None:
    if options.json:
        common.print_json(report_json(news, project))
    else:
        print(summary_markdown(news, project), end="", flush=True)
    if out:
        progress(f"Report: {out / _PAGE}")
