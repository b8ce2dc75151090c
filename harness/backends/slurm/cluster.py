"""Slurm's commands, the nodes that a job could get, and the options for sbatch."""

import math
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from harness.core.debug import debug_command
from harness.core.errors import MachineError, UsageError
from harness.scenario.load import Load
from harness.scenario.schema import Scenario

_PATIENCE = 120.0
# These describe the harness's own Python, devices and job, or would change what Slurm prints.
_NOT_INHERITED = (
    *("PYTHON", "PYTEST_", "VIRTUAL_ENV", "VLLM_HARNESS_", "CUDA_VISIBLE_DEVICES"),
    *("SLURM_", "SRUN_", "SINFO_", "SCONTROL_", "SCANCEL_", "SBATCH_WAIT", "SBATCH_ARRAY"),
    # Each of these is an option that slurm-options refuses.
    *("SBATCH_CLUSTERS", "SBATCH_GPUS", "SBATCH_GRES=", "SBATCH_NO_KILL"),
)
_OF_THE_SITE = ("SLURM_CONF", "SLURM_JWT")

_LAYOUT = "the scenario decides a job's nodes and GPUs; choose their type with --constraint"
_ONE_JOB = "the harness submits and follows one job for each case, on this cluster"
_RESERVED = {
    **dict.fromkeys(("--nodes", "-N", "--ntasks", "-n", "--ntasks-per-node"), _LAYOUT),
    **dict.fromkeys(("--gres", "--gpus", "-G", "--gpus-per-node", "--gpus-per-task"), _LAYOUT),
    **dict.fromkeys(("--array", "-a", "--clusters", "-M", "--wait", "-W", "--wrap"), _ONE_JOB),
    **dict.fromkeys(("--requeue", "--test-only", "--no-kill", "-k"), _ONE_JOB),
}
_LOAD_ALLOWANCE = 1800.0  # seconds; how long requests take is not known in advance


def environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_OF_THE_SITE) or not f"{name}=".startswith(_NOT_INHERITED)
    }


def run(*command: str, patience: float = _PATIENCE, env: Mapping[str, str] | None = None) -> str:
    debug_command(command)
    try:
        done = subprocess.run(
            command,
            env=env or environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=patience,
            start_new_session=True,  # a second Ctrl-C must not cut a clean-up short
        )
    except FileNotFoundError:
        raise MachineError(f"the slurm runtime needs {command[0]}, which is not here") from None
    except subprocess.TimeoutExpired:
        raise MachineError(f"Slurm's {command[0]} did not finish in {patience:g} s") from None
    if done.returncode != 0:
        raise MachineError(f"{command[0]} failed: {last_words(done.stderr or done.stdout)}")
    return done.stdout


def show(kind: str, name: str) -> list[dict[str, str]]:
    """Parses `scontrol show`. A key's first value counts, since free text comes later."""
    rows = run("scontrol", "--oneliner", "show", kind, name).splitlines()
    records = [dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", row))) for row in rows]
    if not any(records):
        raise MachineError(f"Slurm knows no {kind} {name}")
    return [record for record in records if record]


def last_words(output: str) -> str:
    """Returns the end of a command's output as one line, for an error message."""
    return "; ".join(dict.fromkeys(output.strip().splitlines()))[-1000:] or "no message"


@dataclass(frozen=True)
class Machine:
    """One node as sinfo lists it."""

    name: str
    gpus: int
    cores: int
    is_up: bool


@dataclass(frozen=True)
class Cluster:
    """The nodes that a job could get, whether or not they are free now."""

    machines: list[Machine]
    longest_minutes: int | None  # that a job may ask for

    @property
    def gpus(self) -> int:
        return sum(machine.gpus for machine in self.machines)


def read_cluster(partitions: Sequence[str]) -> Cluster:
    listing = run("sinfo", "--all", "--Node", "--noheader", "--format=%N|%P|%l|%c|%T|%G")
    return parse_cluster(listing, partitions)


def parse_cluster(listing: str, partitions: Sequence[str]) -> Cluster:
    """With no partition named, all count, since a site may route a job by what it asks for."""
    machines, limits, known = {}, [], set()
    for row in listing.splitlines():
        name, marked, limit, cores, state, gres = row.strip().split("|", 5)
        known.add(partition := marked.removesuffix("*"))
        if partitions and partition not in partitions:
            continue
        gpus = sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)*?:(\d+)(?=$|[,(])", gres)))
        is_up = not re.search(r"down|drain|fail|inval|\*", state)
        machines[name] = Machine(name, gpus, int(cores.rstrip("+")), is_up)
        if (partitions or marked != partition) and (minutes := _minutes(limit)):
            limits.append(minutes)
    if unknown := [partition for partition in partitions if partition not in known]:
        raise MachineError(f"Slurm has no partition {unknown[0]}, only {', '.join(sorted(known))}")
    if not machines:
        raise MachineError("Slurm shows no node")
    return Cluster(list(machines.values()), min(limits, default=None))


def _minutes(limit: str) -> int | None:
    found = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)
    if not found:
        return None
    days, hours, minutes = (int(part or 0) for part in found.groups())
    return (days * 24 + hours) * 60 + minutes


@dataclass(frozen=True)
class JobShape:
    """What a case's job asks Slurm for."""

    nodes: int
    gpus_per_node: int
    cores_per_node: int
    minutes: int


def check(options: Sequence[str]) -> None:
    """Refuses slurm-options that would contradict the harness's own."""
    for name, reason in _RESERVED.items():
        if value_of(options, name) is not None:
            raise UsageError(f"slurm-options cannot hold {name}: {reason}")
    for word in options:
        if "\0" in word or re.match(r"--?[\w-]+\s", word):
            raise UsageError(f"slurm-options: write one word such as --qos=low, not {word!r}")


def value_of(options: Sequence[str], *names: str) -> str | None:
    """Returns the value of the last option with one of these names."""
    value = None
    for word, following in zip(options, [*options[1:], ""], strict=False):
        for name in names:
            joined = f"{name}=" if name.startswith("--") else name
            if word == name:
                value = following
            elif word.startswith(joined):
                value = word.removeprefix(joined)
    return value


def excluding(nodes: set[str], options: Sequence[str]) -> list[str]:
    """Returns the options with these nodes added to any --exclude of the user's."""
    theirs = value_of(options, "--exclude", "-x")
    word = "--exclude=" + ",".join(filter(None, [theirs, *sorted(nodes)]))
    return [*options, word] if nodes else list(options)


def partitions(options: Sequence[str]) -> list[str]:
    named = value_of(options, "--partition", "-p") or os.environ.get("SBATCH_PARTITION")
    return named.split(",") if named else []


def minutes_for(scenario: Scenario, further_loads: Sequence[list[Load]] = ()) -> int:
    """Returns a time limit so long that the case's own timeouts come first."""
    timeouts = scenario.timeouts
    loads = sum(load.timeout if load.command else load.duration or 0 for load in scenario.load)
    launch = timeouts.startup + timeouts.stall + timeouts.shutdown + loads + _LOAD_ALLOWANCE
    launch += scenario.accuracy.timeout if scenario.accuracy else 0
    if (fault := scenario.fault) and fault.role:  # the lease's end, and a restart
        launch += timeouts.stall + _LOAD_ALLOWANCE + (timeouts.startup if fault.restart else 0)
    has_reference = bool(scenario.reference)
    seconds = launch * (1 + scenario.shutdown.restart + has_reference)
    if further_loads:  # a search sends only as many as take about as long as a few starts
        seconds += sum(x.duration or 0 for load in further_loads for x in load) + _LOAD_ALLOWANCE
    return math.ceil(seconds / 60)


def sbatch_words(name: str, shape: JobShape, options: Sequence[str]) -> list[str]:
    """Returns sbatch's options. The user's come after those that they may override."""
    safe_name = re.sub(r"[^\w.\[\]-]", "_", name)[:100]
    words = [f"--job-name=vllm-harness:{safe_name}", f"--time={shape.minutes}"]
    if value_of(options, "--cpus-per-gpu") is None:
        words.append(f"--cpus-per-task={shape.cores_per_node}")
    words += ["--output=/dev/null", "--chdir=/", *options, "--no-requeue"]
    words += [f"--nodes={shape.nodes}", "--ntasks-per-node=1"]
    if shape.gpus_per_node:
        words.append(f"--gres=gpu:{shape.gpus_per_node}")
    return words
