"""vllm-harness run --dry-run"""

import shlex
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from harness.analysis.logs.rules import load_rules
from harness.analysis.reports.failures import row
from harness.cli import common
from harness.core.text import printable, progress
from harness.run.dry_run import ERROR, SKIPPED, WOULD_RUN, DryRun
from harness.scenario.cases import Case
from harness.scenario.settings import Settings

_CHOSEN_LATER = "A run chooses its ports and served name anew, and takes the devices that are free."
_NOT_INSTALLED = (
    "until this vLLM is installed: its paths, whether it exists for this machine, and whether it "
    "has the scenario's flags and packages. Flags may then be renamed, and timeouts added"
)
_NO_VERSION = "its version, too. This is the plan for the newest, and the case may yet be skipped"


def dry_run(options: Namespace, cases: Sequence[Case], sides: dict[str | None, Settings]) -> int:
    """Prints what each case would start on each side of a comparison, or on the only vLLM."""
    for settings in sides.values():
        load_rules(settings.rules)  # as a run would, to find their mistakes
    if (only := sides.get(None)) and only.url:
        from harness.cli.running_server import dry_run_at  # slow to import

        return dry_run_at(options, cases, only)
    runs = {side: DryRun(settings) for side, settings in sides.items()}
    show = progress if options.json else print
    described: list[dict[str, Any]] = []
    for case in cases:
        for side, run in runs.items():
            described.append(run.describe(case) | {"side": side})
            show(printable("\n".join(_case(described[-1]))))
    counts = Counter(one["outcome"] for one in described)
    needed = [*{str(d): d for one in described for d in one["downloads"]}.values()]
    tally = ", ".join(f"{count} {outcome.replace('-', ' ')}" for outcome, count in counts.items())
    show(f"{tally or 'This shard has no case'}. Nothing was started. {_total(needed)}")
    if counts[WOULD_RUN]:
        show(_CHOSEN_LATER)
    if options.json:
        common.print_json({"dry_run": True, "cases": described, "downloads": needed})
    return 3 if counts[ERROR] or not counts[WOULD_RUN] else 0


def _case(case: dict[str, Any]) -> Iterator[str]:
    title = f"{case['outcome'].upper().replace('-', ' ')} {case['case']}"
    title += f", {case['side'].upper()}" if case["side"] else ""
    yield f"{title}: {case['reason']}" if case["outcome"] in (SKIPPED, ERROR) else title
    for download in case["downloads"]:
        yield "  " + row("download", f"{download['what']} ({_size(download['bytes'])})")
    if case["reservation"]:
        yield "  " + row("reserve", case["reservation"])
    for launch in case["launches"]:
        if launch["part"]:
            yield f"  then, unless the case has failed, its {launch['part']}:"
        yield from (f"{'    ' if launch['part'] else '  '}{line}" for line in _launch(launch))


def _launch(launch: dict[str, Any]) -> Iterator[str]:
    setting = [launch["layout"], launch["mode"], launch["device"], launch["runtime"]]
    version = launch["version"] or "of an unknown version"
    yield row("runs", f"vLLM {version} ({launch['vllm']}), {', '.join(map(str, setting))}")
    yield row("model", launch["model"])
    if launch["image"]:
        yield row("image", launch["image"])
    if not launch["is_installed"]:
        yield row("unknown", _NOT_INSTALLED)
    if not launch["version"]:
        yield row("unknown", _NO_VERSION)
    yield from (row("stand-in", note) for note in launch["stand_ins"])
    yield from (row("override", note) for note in launch["overrides"])
    for node in launch["nodes"]:
        yield row(node["name"], _devices(node))
        yield from (f"  {line}" for line in _node(node))


def _devices(node: dict[str, Any]) -> str:
    cores = f"cores {', '.join(map(str, node['cores']))}" if node["cores"] else ""
    devices = ", ".join(f"GPU {gpu}" for gpu in node["gpus"]) or cores
    return " on ".join(filter(None, (devices, node.get("host"))))


def _node(node: dict[str, Any]) -> Iterator[str]:
    for place, source in node["mounts"].items():
        yield row("mount", source if source == place else f"{source} at {place}")
    yield from (row(key, node[key]) for key in ("user", "folder") if node[key])
    yield from (row("device", device) for device in node["devices"])
    yield from (row("cap-add", name) for name in node["capabilities"])
    yield from (row("ulimit", f"{name}={limit}") for name, limit in node["ulimits"].items())
    if private := [*node["private_folders"], *node["private_files"]]:
        yield row("private", f"a fresh path for each of {', '.join(private)}")
    if "flags" in node:  # offline, the driver passes them on
        yield row("engine", shlex.join(node["flags"]))
        for rank, env in enumerate(node["envs"]):
            yield from [row(f"DP {rank}", " ".join(_assignments(env)))] if env else ()
    yield from (f"{assignment} \\" for assignment in _assignments(node["env"]))
    if ray := node.get("ray"):
        yield " ".join([*_assignments(ray["env"]), shlex.join(ray["command"])])
    if node["command"]:
        yield shlex.join(node["command"]) + ("  # with the same variables" if ray else "")


def _assignments(env: dict[str, str]) -> list[str]:
    return [f"{name}={shlex.quote(value)}" for name, value in env.items()]


def _total(needed: list[dict[str, Any]]) -> str:
    if not needed:
        return "Nothing would be downloaded."
    known = sum(download["bytes"] or 0 for download in needed)
    unknown = sum(not download["bytes"] for download in needed)
    sizes = (known and _size(known), unknown and f"{unknown} of unknown size")
    return f"To download: {', and '.join(size for size in sizes if size)}."


def _size(size: int | None) -> str:
    return f"{max(1, round(size / 2**20)):,} MiB" if size else "size unknown"
