"""The commands `vllm-harness bisect`, `shrink` and `explore`."""

import shlex
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from harness.analysis.logs.rules import load_rules
from harness.analysis.reports.failures import row, summary
from harness.cli import common
from harness.cli.replay import open_replay
from harness.core.errors import UsageError
from harness.core.recording.format import write_atomically, write_json
from harness.core.text import counted, printable, progress, shorten
from harness.repro.replay.source import Replay
from harness.run.manifest import describe_topology
from harness.scenario.cases import Case
from harness.scenario.catalogue import select_cases
from harness.scenario.settings import Settings, require_launches
from harness.scenario.values import seconds
from harness.search.bisect.bisection import Bisection
from harness.search.bisect.candidates import BisectOptions
from harness.search.bisect.difference import FAILS, DifferenceSubject, parse_condition
from harness.search.bisect.report import issue_text
from harness.search.command import CommandSubject
from harness.search.explore.exploration import Exploration, ExploreOptions, ExploreResult
from harness.search.runner import interruptible
from harness.search.shrink.shrinking import Shrinking, ShrinkOptions
from harness.search.subjects import BugFilter, CaseSubject, Subject
from harness.search.trial import Bug

_HOW_TO_RESUME = ", and the same command goes on from here"
_REPLAYS = {
    True: "it showed again on a new server",
    False: "it did not show again on a new server, so it may be flaky; try --repeat",
    None: "not replayed within the budget, so it has all that its server was sent",
}


def mistakes_in(options: Namespace) -> dict[str, object]:
    """Checks the options that bisect and shrink share. Maps each message to whether it applies."""
    return {
        "--confidence must be from 0.5 to below 1, such as 0.99": not 0.5 <= options.confidence < 1,
        "--min-rate must be from 0.001 to 1, such as 0.1": not 0.001 <= options.min_rate <= 1,
        "--max-runs must be at least 1": options.max_runs is not None and options.max_runs < 1,
        "--error has an empty value": options.error is not None and not options.error.strip(),
    }


def max_seconds(options: Namespace) -> float | None:
    return _duration("--max-time", options.max_time)


def _duration(flag: str, text: str | None) -> float | None:
    try:
        return None if text is None else seconds(text)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None


def case_and_settings(options: Namespace) -> tuple[Case, Settings, Replay | None]:
    """Returns the case and the settings of a scenario, a recording or a bundle."""
    if opened := open_replay([options.scenario], options):
        return replace(opened[0].case, further_loads=()), opened[1], opened[0]
    require_launches(settings := common.settings(options), "a search")
    return one_case(options), settings, None


def one_case(options: Namespace) -> Case:
    """Returns the one case that `-k` picks.

    A whole label outranks a part of one, so `eager` does not also mean `control-eager`.
    """
    cases, keyword = select_cases(common.project(), [options.scenario]), options.keyword
    word = (keyword or "").lower()
    whole = [case for case in cases if case.id.lower().endswith(f"[{word}]")]
    chosen = whole or [case for case in cases if word in case.id.lower()]
    if len(chosen) == 1:
        return chosen[0]
    problem = f"-k {keyword} fits {len(chosen)} cases" if keyword else "a search takes one case"
    raise UsageError(f"{problem}; pick one with -k: {', '.join(c.id for c in chosen or cases)}")


def bisect(options: Namespace) -> int:
    _refuse_contradictions(options)
    require_launches(settings := common.settings(options), "a search")
    if options.run and settings.deadline:
        options.max_time = min(settings.deadline, max_seconds(options) or settings.deadline)
    load_rules(settings.rules)
    bug_filter = BugFilter(options.error, options.any_failure)
    bisection = Bisection(
        _bisect_options(options), _subject(options, settings), bug_filter, settings
    )
    if options.estimate:
        estimate = bisection.estimate()
        if options.json:
            common.print_json(asdict(estimate))
        return 0
    with interruptible(lambda: _HOW_TO_RESUME):
        found = bisection.run(options.fresh)
    text, report = issue_text(found), found.journal.folder / "report.md"
    if options.json:
        common.print_json(found.as_json() | {"markdown": text})
    else:
        print(text, end="", flush=True)
    write_atomically(report, text)
    progress(f"\nReport and recordings: {report.parent}")
    return found.exit_code


def _refuse_contradictions(options: Namespace) -> None:
    has_command = options.run is not None
    texts = (options.run, options.good, options.bad, options.repo, options.versions)
    template = options.image_template
    mistakes: dict[str, object] = {
        "name either a scenario or --run COMMAND": bool(options.scenario) == has_command,
        "an option has an empty value": any(t is not None and not t.strip() for t in texts),
        "name the end that has the bug with --bad, or list --versions": not (
            options.bad or options.versions
        ),
        "-k picks a scenario's case, and does not go with --run": has_command and options.keyword,
        "--when looks at a scenario, and does not go with --run": has_command and options.when,
        "--error and --any-failure pick among failures, which --when does not look for": (
            options.when not in (None, FAILS) and (options.error or options.any_failure)
        ),
        "--run-timeout needs --run": options.run_timeout is not None and not has_command,
        "--jobs must be at least 1": options.jobs is not None and options.jobs < 1,
        "--run gives its command every GPU, so --jobs can only be 1": (
            has_command and (options.jobs or 1) > 1
        ),
        "--no-install needs --run": options.no_install and not has_command,
        "--no-install installs nothing, so it takes no --with, --patch or --image-template": (
            options.no_install and (options.additions or options.patch or template)
        ),
        "--error and --any-failure exclude each other": options.error and options.any_failure,
        "--image-template needs {version} in it": template and "{version}" not in template,
        "--sample takes a number from 1, and needs --repo and --good": options.sample is not None
        and not (options.sample > 0 and options.repo and options.good),
        "--sample goes with neither --find-fix nor --versions": options.sample
        and (options.find_fix or options.versions),
    }
    common.refuse(mistakes | mistakes_in(options))


def _bisect_options(options: Namespace) -> BisectOptions:
    return BisectOptions(
        good=options.good,
        bad=options.bad,
        versions=tuple(map(str.strip, options.versions.split(","))) if options.versions else (),
        repo=Path(options.repo).expanduser() if options.repo else None,
        image_template=options.image_template and options.image_template.removeprefix("image:"),
        find_fix=options.find_fix,
        no_install=options.no_install,
        sample=options.sample,
        confidence=options.confidence,
        min_rate=options.min_rate,
        max_runs=options.max_runs,
        max_seconds=max_seconds(options),
        keeps_servers=not options.fresh_servers,
        jobs=options.jobs,
    )


def _subject(options: Namespace, settings: Settings) -> Subject:
    if options.run:
        timeout = _duration("--run-timeout", options.run_timeout)
        return CommandSubject(options.run, not options.no_install, timeout, max_seconds(options))
    case = one_case(options)
    if options.when is None:
        return CaseSubject(case)
    return DifferenceSubject(case, parse_condition(options.when), settings)


def shrink(options: Namespace) -> int:
    common.refuse(mistakes_in(options))
    out = Path(options.out) if options.out else None
    if out and (out.exists() or not out.parent.is_dir()):
        flaw = "exists already" if out.exists() else "is in no folder that exists"
        raise UsageError(f"--out: {out} {flaw}; name another file")
    seconds = max_seconds(options)
    case, settings, replay = case_and_settings(options)
    cause = None if options.error or not replay else replay.root_cause
    bug_filter = BugFilter(
        options.error, bug=Bug(summary(cause), signature=cause.signature) if cause else None
    )
    shrink_options = ShrinkOptions(
        options.confidence, options.min_rate, options.max_runs, seconds, not options.fresh_servers
    )
    with interruptible(lambda: _HOW_TO_RESUME):
        answer = Shrinking(case, bug_filter, shrink_options, settings).run(options.fresh)
    file = answer.folder / "smallest.yaml"
    if answer.scenario:
        write_atomically(file, answer.scenario)
        if out:
            write_atomically(file := out, answer.scenario)
    if options.json:
        common.print_json(answer.as_json() | {"file": answer.scenario and str(file)})
        return answer.exit_code
    print(printable("\n".join(answer.lines())))
    if answer.proof:
        print(printable(f"Scenario: {file}"))
        print(
            printable(
                f"To report it: vllm-harness bundle {shlex.quote(str(answer.proof.recording))}"
            )
        )
    return answer.exit_code


def explore(options: Namespace) -> int:
    limits = {"--max-launches": options.max_launches, "--max-ranks": options.max_ranks}
    common.refuse(
        {f"{name} must be at least 1": n is not None and n < 1 for name, n in limits.items()}
        | {"--sequences must be from 1 to 1000": not 1 <= options.sequences <= 1000}
    )
    seconds = max_seconds(options) or 0
    case, settings, _ = case_and_settings(options)
    seed = case.scenario.seed if options.seed is None else options.seed
    explore_options = ExploreOptions(
        seed, seconds, options.max_launches, options.max_ranks, options.sequences
    )
    exploration = Exploration(case, explore_options, settings)
    explored = exploration.explored
    with interruptible(lambda: _so_far(explored)):
        exploration.run()
    write_json(explored.folder / "exploration.json", result := _as_json(explored, seed))
    if options.json:
        common.print_json(result)
    else:
        print(printable("\n".join(_lines(explored))))
    if explored.failures:
        return 1
    return 3 if explored.errors or not any(one.sequences for one in explored.launches) else 0


def _so_far(explored: ExploreResult) -> str:
    if not explored.launches:
        return ""
    return "\n".join(["", "Before the last server:", *_lines(explored)])


def _lines(explored: ExploreResult) -> Iterator[str]:
    for found in explored.failures.values():
        yield f"FOUND {found.error}"
        times = f"; {found.times} times in all" if found.times > 1 else ""
        yield "  " + row("in", found.set_up + times)
        yield "  " + row("scenario", f"{found.file} ({_REPLAYS[found.replays]})")
        yield "  " + row("logs", str(found.recording))
    yield from (f"Left out {shorten(text, 300)}" for text in explored.left_out)
    yield from (f"Known failure in {shorten(text, 300)}" for text in explored.known_failures)
    yield from (f"ERROR {shorten(text, 300)}" for text in explored.errors)
    launches = explored.launches
    yield (
        f"{counted(len(explored.failures), 'failure')}. {counted(len(launches), 'server')} with "
        f"{counted(len({one.set_up for one in launches}), 'set-up')} took "
        f"{counted(sum(one.requests for one in launches), 'request')}, and completed "
        f"{counted(sum(one.sequences for one in launches), 'sequence')}. Results: {explored.folder}"
    )


def _as_json(explored: ExploreResult, seed: int) -> dict[str, Any]:
    return {
        "format": 1,
        "seed": seed,
        "results": str(explored.folder),
        "failures": [
            asdict(found) | {"file": str(found.file), "recording": str(found.recording)}
            for found in explored.failures.values()
        ],
        "launches": [
            {
                "topology": describe_topology(one.set_up.topology),
                "mode": one.set_up.mode,
                "role": one.set_up.role,
                "outcome": one.attempt.verdict.outcome,
                "sequences": one.sequences,
                "requests": one.requests,
                "recording": str(one.attempt.folder),
            }
            for one in explored.launches
        ],
        "left_out": explored.left_out,
        "known_failures": explored.known_failures,
        "errors": explored.errors,
    }
