"""One case's job. Its batch script only holds the nodes, and supervisors run as its steps."""

import asyncio
import json
import re
import secrets
import shlex
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.backends.base import SUPERVISOR_FOLDER, Channel, Evicted, supervisor_command
from harness.backends.image_file import AGENT_INSIDE
from harness.backends.pipes import PipeChannel
from harness.backends.slurm import cluster
from harness.backends.slurm.containers import Step, step_for
from harness.core.cache import cache_folder
from harness.core.debug import debug_command
from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds
from harness.core.text import progress
from harness.core.waiting import Wait

_KEEPER = Path(__file__).with_name("keeper.py")
_ORPHAN_PATIENCE = 60  # seconds without a sign of the keeper, after which a job ends itself
_CANCEL_PATIENCE = 30.0
_CONTROLLER_PAUSES = (1.0, 5.0, 15.0)
_SLOWEST_POLL = 10.0
_STEP_PATIENCE = 900.0  # a node's prolog runs first, and an image may have to be unpacked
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

_OUT_OF_MEMORY = re.compile(r"oom.kill|Out Of Memory")

_IF_SHARED = """
while [ "$1" != -- ]; do
    if [ ! -e "$1" ]; then
        echo "$SLURMD_NODENAME does not see $1, and the nodes must share that folder" >&2
        exit 1
    fi
    shift
done
shift
exec "$@"
"""
# Whichever step comes first makes the pipe. Neither can open it before the other does.
_PIPE = """
mkfifo -m 600 "$1" 2>/dev/null
[ -p "$1" ] && [ -O "$1" ] || { echo "$SLURMD_NODENAME cannot make the pipe $1" >&2; exit 1; }
"""
_INTO_PIPE = _PIPE + 'exec cat >"$1"'
_FROM_PIPE = _PIPE + 'exec <"$1"; rm "$1"; shift; exec "$@"'


@dataclass(frozen=True)
class Job:
    """A submitted job. Its batch script only holds the nodes, and the work is done in steps."""

    id: str
    pulse: Path  # in a folder that the nodes share

    def wait(self, case: str) -> dict[str, str]:
        """Waits until the job runs, and returns the address of each node by name."""
        began, shown = time.monotonic(), "None"
        with Wait(is_announced=True) as wait:
            while (record := self._record())["JobState"] in _WAITING:
                # Of several partitions, the reason may be that of only one.
                if _HOPELESS.search(reason := record["Reason"]) and "," not in record["Partition"]:
                    raise MachineError(f"Slurm will never start job {self.id}: {reason}")
                if reason != shown:
                    progress(f"{case} waits as Slurm job {self.id} ({(shown := reason)})")
                wait.update(f"waiting as Slurm job {self.id}", "" if reason == "None" else reason)
                time.sleep(min(_SLOWEST_POLL, 0.1 + (time.monotonic() - began) / 10))
        self._require_undisturbed(record)
        nodes = cluster.show("node", record["NodeList"])
        return {node["NodeName"]: node.get("NodeAddr", node["NodeName"]) for node in nodes}

    def require_undisturbed(self) -> None:
        self._require_undisturbed(self._record())

    def _require_undisturbed(self, record: dict[str, str]) -> None:
        if cause := disturbance(record):
            raise Evicted(f"Slurm took back job {self.id}: {cause}")

    def _record(self) -> dict[str, str]:
        for pause in _CONTROLLER_PAUSES:  # a busy controller turns requests away
            try:
                return cluster.show("job", self.id)[0]
            except MachineError as error:
                if "Invalid job id" in str(error):
                    raise Evicted(f"Slurm no longer knows job {self.id}") from error
            time.sleep(pause)
        return cluster.show("job", self.id)[0]


def disturbance(record: dict[str, str]) -> str | None:
    """Returns why Slurm ended or interrupted a job, or None if it has run all along."""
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
    """Submits a job, which is cancelled when the block ends or the harness dies."""
    pulse = cache_folder() / "slurm" / secrets.token_hex(8) / "pulse"
    hold = (
        f'last=none; while now=$(cat {shlex.quote(str(pulse))}); [ "$now" != "$last" ]; '
        f"do last=$now; sleep {_ORPHAN_PATIENCE}; done"
    )
    sbatch = ["sbatch", "--parsable", *words, f"--wrap={hold}"]
    debug_command(sbatch)
    keeper = subprocess.Popen(
        [sys.executable, "-I", "-S", _KEEPER, pulse, str(_ORPHAN_PATIENCE / 12), *sbatch],
        env=cluster.environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert keeper.stdin and keeper.stdout
    try:
        answer = json.loads(keeper.stdout.readline() or "{}")
        if not answer.get("job"):
            cause = cluster.last_words(answer.get("error", ""))
            raise MachineError(f"Slurm did not take the job: {cause}")
        yield Job(answer["job"], pulse)
    finally:
        keeper.stdin.close()
        keeper.stdout.close()
        with suppress(subprocess.TimeoutExpired):  # it goes on trying without us
            keeper.wait(_CANCEL_PATIENCE)


def _srun(job: Job, hosts: Sequence[str], step: Step, prefix: Sequence[str] = ()) -> list[str]:
    """Returns an srun command that runs once on each host, if the host sees the step's paths."""
    paths = () if step.options else step.paths  # Pyxis says itself what it cannot mount
    return [
        *("srun", f"--jobid={job.id}", f"--nodelist={','.join(hosts)}", "--job-name=vllm-harness"),
        *(f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}", "--ntasks-per-node=1"),
        *("--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--quiet"),
        *step.options,
        *("/bin/sh", "-c", _IF_SHARED, "sh", *paths, "--", *prefix, *step.command),
    ]


def run_step(job: Job, hosts: Sequence[str], step: Step, patience: float = _STEP_PATIENCE) -> str:
    """Runs a step to its end, and returns what it prints."""
    try:
        return cluster.run(*_srun(job, hosts, step), patience=patience, env=step.env)
    except MachineError:
        job.require_undisturbed()
        raise


def agent_folder(needs: NodeNeeds) -> str:
    return AGENT_INSIDE if needs.image else str(SUPERVISOR_FOLDER.parent)


def in_private_shm(needs: NodeNeeds) -> list[str]:
    """Returns the prefix that gives a command its own /dev/shm, apart from other jobs' files."""
    return [needs.python, "-I", "-S", f"{agent_folder(needs)}/private_shm.py"]


class SlurmRuntime:
    """Runs each node as a step of a Slurm job, in a container of `engine` if it has an image."""

    name = "slurm"

    def __init__(
        self,
        job: Job,
        head: str,
        with_private_shm: Collection[tuple[str, bool]],  # a host, and whether in an image
        engine: str | None,
    ) -> None:
        self._job, self._head, self._with_private_shm = job, head, with_private_shm
        self._engine = engine

    async def start(self, needs: NodeNeeds) -> Channel:
        command = supervisor_command(needs.python, agent_folder(needs))
        if (needs.host, bool(needs.image)) in self._with_private_shm:
            command = [*in_private_shm(needs), *command]
        step, hosts = self._step(needs, command), [needs.host or self._head]
        # Input takes a step of its own. Where srun's connection carries data both ways, TCP
        # holds small writes back, which adds 40 ms to the first token of a request.
        pipe = f"/tmp/vllm-harness-{secrets.token_hex(8)}"
        sending = Step(["/bin/sh", "-c", _INTO_PIPE, "sh", pipe], step.paths, step.env)
        channel = await PipeChannel.open(
            _srun(self._job, hosts, step, ["/bin/sh", "-c", _FROM_PIPE, "sh", pipe]),
            partial(self._explain, needs),
            step.env,
            sending=_srun(self._job, hosts, sending),
        )
        if needs.image:  # which may first be unpacked, for longer than a supervisor has to answer
            await _await_greeting(channel)
        return channel

    def _explain(self, needs: NodeNeeds, code: int, errors: str) -> str:
        self._job.require_undisturbed()
        if code != 0:  # the supervisor may not have ended vLLM
            command = supervisor_command(needs.python, agent_folder(needs), "sweep")
            with suppress(MachineError):
                run_step(self._job, [needs.host or self._head], self._step(needs, command), 120)
        if _OUT_OF_MEMORY.search(errors):
            cause = "a process was killed at its memory limit; raise --mem in slurm-options"
            raise Evicted(f"Slurm cut job {self._job.id} short: {cause}")
        return cluster.last_words(errors)

    def run_python(self, needs: NodeNeeds, script: str) -> str:
        step = self._step(needs, [needs.python, "-c", script])
        return run_step(self._job, [needs.host or self._head], step)

    def _step(self, needs: NodeNeeds, command: list[str]) -> Step:
        return step_for(self._engine, needs, command, bool(needs.gpu_uuids))


async def _await_greeting(channel: PipeChannel) -> None:
    try:
        with suppress(TimeoutError):  # the first question then says that nobody answers
            async with asyncio.timeout(_STEP_PATIENCE):
                await channel.greeting()
    except asyncio.CancelledError:
        await channel.destroy()
        raise
