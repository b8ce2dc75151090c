"""vllm-harness clean"""

from argparse import Namespace

from harness import cache
from harness.cli import common
from harness.errors import MachineError
from harness.runtime import engine
from harness.text import printable, progress


def clean(options: Namespace) -> int:
    try:
        client = engine.connect()
    except MachineError:
        progress("No Docker engine can be reached, so no container was looked for.")
        containers = []
    else:
        containers = engine.remove_abandoned_containers(client)
    drafts = [str(draft) for draft in cache.remove_abandoned_drafts()]
    if options.json:
        common.print_json({"containers": containers, "folders": drafts})
    else:
        removed = "\n".join(f"removed {name}" for name in containers + drafts)
        print(printable(removed or "nothing to remove"))
    return 0
