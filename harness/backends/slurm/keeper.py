"""Submits one job, and cancels it at the end of its own input: when the harness ends in any way.

It runs as a script, in a session of its own. It also keeps changing a file, for want of which
the job ends itself; that covers the loss of this process, or of its whole machine.
"""

import contextlib
import itertools
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

_CANCEL_ATTEMPTS = 3


def main(pulse: Path, interval: float, sbatch: list[str]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    job = None
    try:
        pulse.parent.mkdir(parents=True)
        pulse.write_text("submitted")
        done = subprocess.run(
            sbatch, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
        ids = (row.partition(";")[0] for row in reversed(done.stdout.splitlines()))
        job = next(filter(str.isdigit, ids), None)
        _say(job=job, error=done.stderr)
        if job:
            _beat(pulse, interval)
    except OSError as error:
        _say(job=None, error=str(error))
    finally:
        if job:
            _cancel(job)
        shutil.rmtree(pulse.parent, ignore_errors=True)


def _say(**fields: str | None) -> None:
    with contextlib.suppress(OSError):
        os.write(1, json.dumps(fields).encode() + b"\n")


def _beat(pulse: Path, interval: float) -> None:
    for count in itertools.count():
        if select.select([0], [], [], interval)[0]:
            return
        # In place and never empty, so that no reader sees the same text twice.
        with contextlib.suppress(OSError), pulse.open("r+") as file:
            file.write(f"{count:12}")


def _cancel(job: str) -> None:
    for attempt in range(_CANCEL_ATTEMPTS):
        time.sleep(attempt)
        if subprocess.run(["scancel", job], capture_output=True).returncode == 0:
            return


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
