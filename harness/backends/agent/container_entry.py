"""Starts a command inside Apptainer or Pyxis, with what Docker's engine would have set for it.

Standard library only.
"""

import json
import os
import resource
import sys

_DRIVER = "/.singularity.d/libs"  # where Apptainer puts the host's libcuda
_UNNAMED = {"locks": 10}  # Python has no constant for it


def main() -> None:
    asked = json.loads(sys.argv[1])
    for device in asked["devices"]:
        if not os.path.exists(device):
            sys.exit(f"{os.uname().nodename} has no device {device}")
    # Slurm hands down the soft limit of the login node, and RDMA pins memory.
    most = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
    for name, limit in asked["ulimits"].items():
        _set_limit(name, limit)
    if asked["cores"]:
        os.sched_setaffinity(0, asked["cores"])
    # A scenario's entrypoint calls `vllm` by name, also where that is mounted from the host.
    if (folder := os.path.dirname(sys.executable)) not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([folder, *os.get_exec_path()])
    os.environ["PYTHONNOUSERSITE"] = "1"  # a site may mount the home folders into every container
    if os.path.exists(f"{_DRIVER}/libcuda.so.1"):  # Triton asks the image's ldconfig, in vain
        os.environ["TRITON_LIBCUDA_PATH"] = _DRIVER
    os.execvp(sys.argv[2], sys.argv[2:])


def _set_limit(name: str, limit: int) -> None:
    kind = _UNNAMED.get(name) or getattr(resource, f"RLIMIT_{name.upper()}")
    try:
        resource.setrlimit(kind, (limit, limit))
    except ValueError:
        cause = f"{os.uname().nodename} allows {resource.getrlimit(kind)[1]} at most"
        sys.exit(f"the ulimit {name} cannot be {limit}, since {cause} and only root can raise that")


if __name__ == "__main__":
    main()
