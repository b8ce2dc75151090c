"""python -m campaign. It needs root, dockerd and sshd, for faults of disks, engines and links."""

import argparse
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from campaign.audit import SORTS
from campaign.plan import trials
from campaign.site import open_site
from fixtures.signals import let_children_hear_signals
from harness.core.text import duration, printable


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m campaign", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=3, help="trials at once")
    parser.add_argument("--only", default="", metavar="REGEX", help="trials whose name matches")
    parser.add_argument("--keep", type=Path, default=Path("results/campaign"), metavar="DIR")
    options = parser.parse_args()
    chosen = [trial for trial in trials(options.seed) if re.search(options.only, trial.name)]
    if not chosen:
        parser.error(f"no trial's name matches {options.only}")

    let_children_hear_signals()
    began, tally = time.monotonic(), Counter[str]()
    with_docker = any(trial.runtime == "docker" for trial in chosen)
    with_ssh = any(trial.runtime == "ssh" for trial in chosen)
    with open_site(with_docker, options.keep, with_ssh) as site:
        pool = ThreadPoolExecutor(options.jobs)
        try:
            for trial, flaws in zip(chosen, pool.map(site.run, chosen), strict=True):
                lines = [f"{'FLAWED' if flaws else 'sound '} {trial.name} {trial.parallel}", *flaws]
                print(printable("\n    ".join(lines)), flush=True)
                tally.update({flaw.partition(":")[0] for flaw in flaws})
        finally:
            pool.shutdown(cancel_futures=True)
    print(f"{len(chosen)} trials with seed {options.seed} in {duration(time.monotonic() - began)}")
    print(", ".join(f"{sort}: {tally[sort]}" for sort in SORTS))
    return 1 if tally else 0


if __name__ == "__main__":
    sys.exit(main())
