"""One case's job. Its batch script only holds the nodes; the work is done in steps."""

import json
import re
import secrets
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from harness.cache import cache_folder
from harness.errors import MachineError
from harness.runtime.base import Evicted
from harness.slurm import client
from harness.text import progress

_KEEPER = Path(__file__).with_name("keeper.py")
_ORPHAN_PATIENCE = 60  # seconds without a sign of the keeper, after which a job ends itself
_CANCEL_PATIENCE = 30.0
_CONTROLLER_PAUSES = (1.0, 5.0, 15.0)
_SLOWEST_POLL = 10.0
_WAITING = ("PENDING", "CONFIGURING")
# No other job's end will lift these.
_HOPELESS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|Max\w*Per(Job|Node)|Min[A-Z]|BadConstraints"
    r"|Invalid|NotAllowed|DependencyNeverSatisfied|launch.failed|MaxMemPerLimit|ReservationDeleted"
)
_ENDS = {
    "TIMEOUT": "it reached its time limit; raise it with --time in slurm-options",
    "DEADLINE": "it reached its deadline",
    "PREEMPTED": "it was pre-empted",
    "NODE_FAIL": "a node failed",
    "BOOT_FAIL": "a node failed to boot",
    "OUT_OF_MEMORY": "it ran out of memory; raise that with --mem in slurm-options",
    "CANCELLED": "it was cancelled",
    "COMPLETED": "it saw no sign of the harness in the cache folder, which its nodes must share",
}


@dataclass(frozen=True)
class Job:
    id: str
    pulse: Path  # in a folder that the nodes share

    def wait(self, case: str) -> dict[str, str]:
        """Until it runs. The address of each node, by name."""
        began, shown = time.monotonic(), "None"
        while (record := self._record())["JobState"] in _WAITING:
            # Of several partitions, the reason may be that of only one.
            if _HOPELESS.search(reason := record["Reason"]) and "," not in record["Partition"]:
                raise MachineError(f"Slurm will never start job {self.id}: {reason}")
            if reason != shown:
                progress(f"{case} waits as Slurm job {self.id} ({(shown := reason)})")
            time.sleep(min(_SLOWEST_POLL, 0.1 + (time.monotonic() - began) / 10))
        self._require_undisturbed(record)
        nodes = client.show("node", record["NodeList"])
        return {node["NodeName"]: node.get("NodeAddr", node["NodeName"]) for node in nodes}

    def require_undisturbed(self) -> None:
        self._require_undisturbed(self._record())

    def _require_undisturbed(self, record: dict[str, str]) -> None:
        if cause := disturbance(record):
            raise Evicted(f"Slurm took back job {self.id}: {cause}")

    def _record(self) -> dict[str, str]:
        for pause in _CONTROLLER_PAUSES:  # a busy controller turns requests away
            try:
                return client.show("job", self.id)[0]
            except MachineError as error:
                if "Invalid job id" in str(error):
                    raise Evicted(f"Slurm no longer knows job {self.id}") from error
            time.sleep(pause)
        return client.show("job", self.id)[0]


def disturbance(record: dict[str, str]) -> str | None:
    state = record["JobState"]
    # A job that is pre-empted with a grace time, or was suspended for a while, says it is running.
    if record.get("PreemptTime", "None") != "None":
        return _ENDS["PREEMPTED"]
    if state == "COMPLETING":  # hides how it ended, until the last node has answered
        by_reason = {"TimeLimit": "TIMEOUT", "NodeDown": "NODE_FAIL"}
        return _ENDS.get(by_reason.get(record["Reason"], ""), "it was cancelled, or a node failed")
    if state in ("RUNNING", "SUSPENDED"):
        return "it was suspended" if record.get("SuspendTime", "None") != "None" else None
    return _ENDS.get(state, f"its state is {state} ({record['Reason']})")


@contextmanager
def submitted(words: Sequence[str]) -> Iterator[Job]:
    pulse = cache_folder() / "slurm" / secrets.token_hex(8) / "pulse"
    hold = (
        f'last=none; while now=$(cat {shlex.quote(str(pulse))}); [ "$now" != "$last" ]; '
        f"do last=$now; sleep {_ORPHAN_PATIENCE}; done"
    )
    sbatch = ["sbatch", "--parsable", *words, f"--wrap={hold}"]
    keeper = subprocess.Popen(
        [sys.executable, "-I", "-S", _KEEPER, pulse, str(_ORPHAN_PATIENCE / 12), *sbatch],
        env=client.environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert keeper.stdin and keeper.stdout
    try:
        answer = json.loads(keeper.stdout.readline() or "{}")
        if not answer.get("job"):
            cause = client.last_words(answer.get("error", ""))
            raise MachineError(f"Slurm did not take the job: {cause}")
        yield Job(answer["job"], pulse)
    finally:
        keeper.stdin.close()
        keeper.stdout.close()
        with suppress(subprocess.TimeoutExpired):  # it goes on trying without us
            keeper.wait(_CANCEL_PATIENCE)
