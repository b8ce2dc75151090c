"""vllm-harness clean"""

from argparse import Namespace

from harness import cache
from harness.cli import common
from harness.errors import MachineError
from harness.runtime import engine, orphans
from harness.text import printable, progress


def clean(options: Namespace) -> int:
    try:
        client = engine.connect()
    except MachineError:
        progress("No Docker engine can be reached, so no container was looked for.")
        containers = []
    else:
        containers = engine.remove_abandoned_containers(client)
    abandoned = orphans.abandoned_folders()
    processes = [pid for folder in abandoned for pid in orphans.remove(folder)]
    folders = [*map(str, abandoned + cache.remove_abandoned_drafts())]
    if options.json:
        common.print_json({"containers": containers, "processes": processes, "folders": folders})
    else:
        done = [f"ended process {pid}" for pid in processes]
        done += [f"removed {name}" for name in containers + folders]
        print(printable("\n".join(done) or "nothing to remove"))
    return 0
