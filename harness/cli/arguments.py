"""The arguments of the larger subcommands, apart from their code, which is slow to import."""

from argparse import ArgumentParser

_END = "a release, community-cpu:RELEASE, a date, or with --repo a commit"

_FILES = "summary.md, report.html and junit.xml"

FRESH_SERVERS = "start a server for every run, even if the last one is healthy"
TRUST = "run someone else's recording or bundle without being asked"


def add_bisect(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("what to run").add_argument
    add("scenario", nargs="?", metavar="SCENARIO", help="a scenario's name or file, or one case")
    add("-k", dest="keyword", metavar="WORD", help="the one case whose name has this")
    add("--run", metavar="COMMAND", help="a shell command: exit 0 is good, 125 untestable")
    add("--run-timeout", metavar="DURATION", help="with --run: each run's limit (default: 24h)")
    add("--no-install", action="store_true", help="with --run: the candidates are plain labels")
    add("--error", metavar="TEXT", help="the bug is any failure with this text")
    add("--any-failure", action="store_true", help="the bug is any failure at all")
    add("--when", metavar="CONDITION", help="the bug is a difference, such as 'throughput<800'")

    add = parser.add_argument_group("where to search").add_argument
    add("--good", metavar="END", help=f"without the bug: {_END} (default: walk until one passes)")
    add("--bad", metavar="END", help=f"with the bug: {_END}")
    add("--versions", metavar="A,B,C", help="these targets, oldest first, in place of releases")
    add("--repo", metavar="DIR", help="a clone of vLLM, to go on from releases to commits")
    add("--image-template", metavar="REF", help="your own images, such as 'team/vllm:{version}'")
    add("--find-fix", action="store_true", help="--bad is the older end; find what fixed it")
    add("--sample", type=int, metavar="N", help="if both ends pass, try N commits between them")

    add = parser.add_argument_group("how to use the GPUs").add_argument
    add("--fresh-servers", action="store_true", help=FRESH_SERVERS)
    add("--jobs", type=int, metavar="N", help="candidates at once (default: as idle GPUs allow)")

    add = parser.add_argument_group("when to stop").add_argument
    add("--confidence", type=float, default=0.99, metavar="P", help="(default: 0.99)")
    add("--max-runs", type=int, metavar="N", help="(default: as many as 300 servers take)")
    add("--max-time", metavar="DURATION", help="such as 90m or 4h")
    add(
        "--min-rate",
        type=float,
        default=0.15,
        metavar="P",
        help="the lowest rate to rule out before it 'does not reproduce' (default: 0.15)",
    )
    add("--fresh", action="store_true", help="set an earlier search's journal aside")
    add("--estimate", action="store_true", help="show the candidates and the cost, and run nothing")


def add_report_and_compare(report: ArgumentParser, compare: ArgumentParser) -> None:
    add = report.add_argument
    add(
        "runs",
        nargs="*",
        metavar="RUN",
        help="the folders of tonight's runs (default: the newest run, with its sibling shards)",
    )
    add("--night", dest="night_id", metavar="ID", help="tonight is the runs with this night id")
    add("--results", metavar="DIR", help="where the runs are (default: results)")
    add("--out", metavar="DIR", help=f"where {_FILES} go (default: report, in the results)")
    _add_reporting(report)
    add("--prune", action="store_true", help="remove the logs of old nights, and keep the history")

    compare.add_argument("earlier", metavar="A", help="a run's folder, or one that holds shards")
    compare.add_argument("later", metavar="B", help="the run that is judged beside it")
    compare.add_argument("--out", metavar="DIR", help=f"write {_FILES} there")


def _add_reporting(parser: ArgumentParser) -> None:
    """Adds the options that `report` and `nightly` share. A night hands all of them on."""
    add = parser.add_argument
    add("--bisect", metavar="DURATION", help="search for culprits for this long, such as 45m")
    add("--repo", metavar="DIR", help="a clone of vLLM, for --bisect to search among commits")
    add(
        "--max-slowdown",
        metavar="PERCENT[@DATE]",
        help="red after 3 nights this much slower, such as 20%%; a date accepts those up to it",
    )


def add_nightly(parser: ArgumentParser, scenario_help: str) -> None:
    parser.epilog = "A night has --retries 1 and --bisect 1h by default; --bisect 0 is none."
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help=scenario_help)
    add("--tag", help="only the cases with this tag or mark (default: nightly, if any case has it)")
    add("--jobs", type=int, metavar="N", help="at most this many cases at once")
    add("--dry-run", action="store_true", help="show what would start, and stop there")
    add("--out", metavar="DIR", help="where the report and recordings go (default: nightly-report)")
    _add_reporting(parser)
    add("--no-prune", dest="prune", action="store_false", help="keep the logs of old nights")


def add_pipeline(init: ArgumentParser) -> None:
    add = init.add_argument
    add("--ci", choices=("github", "buildkite"), help="also write a pipeline that runs each night")
    add(
        "--install-from",
        metavar="URL|PATH",
        help="where the pipeline gets the harness (default: where this one came from)",
    )


def add_import(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a deployment file, a script, a log or a report; - for stdin")
    add("--model", metavar="NAME", help="this model, in place of what the text names")
    add("--nth", type=int, metavar="N", help="which of the text's commands, from 1")
    supplies = "a value that the text leaves open; may be repeated"
    add("--set", action="append", default=[], metavar="NAME=VALUE", help=supplies)


def add_shrink(parser: ArgumentParser) -> None:
    _add_case(parser)
    add = parser.add_argument
    add("--error", metavar="TEXT", help="the bug is any failure with this text")
    add("--out", metavar="FILE", help="write the smallest scenario there too")
    add("--confidence", type=float, default=0.95, metavar="P", help="in each need (default: 0.95)")
    add(
        "--min-rate",
        type=float,
        default=0.25,
        metavar="P",
        help="the lowest rate to rule out before it 'does not reproduce' (default: 0.25)",
    )
    add("--max-runs", type=int, metavar="N", help="(default: as many as 100 servers take)")
    add("--max-time", metavar="DURATION", help="such as 90m or 4h")
    add("--fresh-servers", action="store_true", help=FRESH_SERVERS)
    add("--fresh", action="store_true", help="set an earlier search's journal aside")


def add_explore(parser: ArgumentParser) -> None:
    _add_case(parser)
    add = parser.add_argument
    add("--max-time", default="10m", metavar="DURATION", help="(default: 10m)")
    add("--seed", type=int, metavar="N", help="for the draws (default: the scenario's)")
    add("--max-ranks", type=int, metavar="N", help="(default: the scenario's, and at least 2)")
    add("--max-launches", type=int, metavar="N", help="of servers, not counting replays")
    add("--sequences", type=int, default=300, metavar="N", help="for one server (default: 300)")


def add_bundle(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("recording", metavar="RECORDING", help="the folder of a failed case, or of its run")
    add("--out", metavar="FILE", help="the zip file to write (default: CASE.zip)")
    add("--redact", action="append", default=[], metavar="TEXT", help="leave this out too")


def _add_case(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("scenario", metavar="SCENARIO", help="a scenario, one case, a recording or a bundle")
    add("-k", dest="keyword", metavar="WORD", help="the one case whose name has this")
    add("--trust", action="store_true", help=TRUST)
