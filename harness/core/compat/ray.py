"""What the harness knows of Ray, and of how vLLM uses it."""

import re

FIRST_WITH_TOKENS = "2.52"
STARTED = "Ray runtime started."  # `ray start` prints it once its node has joined the cluster
START = "start"  # the name of `ray start --block`, which is the parent of a node's other daemons

# How `ray start` lists a daemon that it has missed, before it kills the others.
MISSED = re.compile(r"\b([a-z_]+) \[exit code=")

TOKEN_FILE = "RAY_AUTH_TOKEN_PATH"
PACK_STRATEGY = "VLLM_RAY_DP_PACK_STRATEGY"
# In VLLM_CONFIG_ROOT, the variables that vLLM is not to copy from the head to other nodes.
NOT_CARRIED_OVER = "ray_non_carry_over_env_vars.json"

# Why a scenario cannot set each of these for a cluster that the harness starts.
_OWN_CLUSTER = "the harness starts a private Ray cluster, and joins no other"
_OWN_TOKEN = "the harness gives each Ray cluster a fresh token"
RESERVED = {
    "RAY_ADDRESS": _OWN_CLUSTER,
    "RAY_REDIS_ADDRESS": _OWN_CLUSTER,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": _OWN_CLUSTER,
    "RAY_AUTH_MODE": _OWN_TOKEN,
    "RAY_AUTH_TOKEN": _OWN_TOKEN,
    TOKEN_FILE: _OWN_TOKEN,
    "RAY_LOG_TO_STDERR": "the harness reads each rank's output on its own node",
    "VLLM_CONFIG_ROOT": "it lists the variables that differ from node to node",
}

_DAEMON = re.compile(
    r"\S*/(gcs_server|raylet)(?: |$)"
    r"|\S+ (?:-u )?\S*/ray/\S*/?(log_monitor|dashboard)\.py(?: |$)"
    r"|\S+ (?:-u )?-m ray\.util\.(client\.server)\b"
    r"|ray::(DashboardAgent|RuntimeEnvAgent)$"
)


def daemon_in(title: str) -> str | None:
    """Names the daemon that has this title. Ray ends a node when any of them dies."""
    if not (found := _DAEMON.match(title)):
        return None
    return re.sub(r"[_.]|(?<=[a-z])(?=[A-Z])", "-", found[found.lastindex or 0]).lower()
