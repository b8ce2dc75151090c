"""Slurm's own commands, and the records that they print."""

import os
import re
import subprocess

from harness.errors import MachineError

_PATIENCE = 120.0
# These describe the harness's own Python, devices and job, or would change what Slurm prints.
_NOT_INHERITED = (
    *("PYTHON", "PYTEST_", "VIRTUAL_ENV", "VLLM_HARNESS_", "CUDA_VISIBLE_DEVICES"),
    *("SLURM_", "SRUN_", "SINFO_", "SCONTROL_", "SCANCEL_", "SBATCH_WAIT", "SBATCH_ARRAY"),
    # Each of these is an option that slurm-options refuses.
    *("SBATCH_CLUSTERS", "SBATCH_GPUS", "SBATCH_GRES=", "SBATCH_NO_KILL"),
)
_OF_THE_SITE = ("SLURM_CONF", "SLURM_JWT")


def environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_OF_THE_SITE) or not f"{name}=".startswith(_NOT_INHERITED)
    }


def run(*command: str, patience: float = _PATIENCE) -> str:
    try:
        done = subprocess.run(
            command,
            env=environment(),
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
    """The first of each key counts, since free text such as a comment comes later."""
    rows = run("scontrol", "--oneliner", "show", kind, name).splitlines()
    records = [dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", row))) for row in rows]
    if not any(records):
        raise MachineError(f"Slurm knows no {kind} {name}")
    return [record for record in records if record]


def last_words(output: str) -> str:
    return "; ".join(dict.fromkeys(output.strip().splitlines()))[-1000:] or "no message"
