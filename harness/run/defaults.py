"""The flags, variables and signal that a case gets where its scenario says nothing."""

import signal
from collections.abc import Iterator
from typing import Any

from harness.deploy.plan import Allocation
from harness.dialect import flags as vllm_flags
from harness.dialect import timeouts
from harness.dialect.versions import (
    Feature,
    cpu_threads_binding,
    has,
    in_range,
    sigterm_drops_timeout,
)
from harness.runtime.supervisor.loopback import LOOPBACK
from harness.scenario.schema import Scenario
from harness.targets.target import Target
from harness.topology import Topology


def stop_signal(
    scenario: Scenario, target: Target, flags: dict[str, Any], overrides: list[str]
) -> signal.Signals:
    if scenario.shutdown.signal:
        return signal.Signals[scenario.shutdown.signal]
    api_servers = str(flags.get("api-server-count", scenario.parallel.dp))
    is_ours = scenario.entrypoint == "serve" and not scenario.fault and api_servers.isdigit()
    if is_ours and sigterm_drops_timeout(target.version, int(api_servers)):
        overrides.append("stopped by SIGINT, since after SIGTERM this vLLM ignores its timeout")
        return signal.SIGINT
    return signal.SIGTERM


def default_flags(
    scenario: Scenario, target: Target, allocation: Allocation, mode: str
) -> dict[str, Any]:
    topology = scenario.parallel.topology
    flags: dict[str, Any] = {"served-model-name": allocation.served_name, "seed": scenario.seed}
    for flag, key in vllm_flags.PARALLEL_FLAGS.items():
        if (value := getattr(topology, key)) != getattr(Topology(), key):
            flags[flag] = value
    if scenario.outputs and scenario.entrypoint == "serve":
        flags["return-tokens-as-token-ids"] = True
    if mode == "eager":
        flags["enforce-eager"] = True
    # By default vLLM kills its engines at once, and its own teardown is never put to the test.
    if has(target.version, Feature.SHUTDOWN_TIMEOUT):
        flags["shutdown-timeout"] = max(1, int(scenario.timeouts.shutdown * 0.75))
    for timeout, seconds in _raised_timeouts(scenario, target, allocation.device):
        # An unknown flag ends vLLM at once, so its source has to show this one.
        if timeout.flag and timeout.flag in target.vocabulary.engine_flags:
            flags[timeout.flag] = seconds
    return flags


def default_env(
    scenario: Scenario, target: Target, allocation: Allocation, node_count: int
) -> dict[str, str]:
    env = {
        "PYTHONUNBUFFERED": "1",
        "VLLM_CONFIGURE_LOGGING": "1",
        "VLLM_LOGGING_LEVEL": "INFO",
        "VLLM_NO_USAGE_STATS": "1",
        **_network_env(scenario, allocation.device),
    }
    if has(target.version, Feature.WORKER_GRACE):
        grace = max(timeouts.DEFAULT_WORKER_GRACE, int(scenario.timeouts.shutdown * 0.5))
        env[timeouts.WORKER_GRACE] = str(grace)
    known = target.vocabulary.variables
    for timeout, seconds in _raised_timeouts(scenario, target, allocation.device):
        is_unknown = known and timeout.name.startswith("VLLM_") and timeout.name not in known
        if not (timeout.flag or is_unknown):
            env[timeout.name] = str(seconds)
    if scenario.fault and scenario.fault.action == "freeze":
        # Its default of five minutes would only be waited out.
        env[timeouts.STEP_TIMEOUT] = str(max(1, int(scenario.timeouts.stall)))
    if scenario.uses_ray:
        env["RAY_DEDUP_LOGS"] = "0"  # each rank's own lines are needed
    if allocation.device == "cpu":
        if in_range(target.version, ">=0.9.1,<0.11.1"):
            env["VLLM_USE_V1"] = "1"  # as on a GPU, where it is the default
        ranks = scenario.parallel.topology.world_size
        binding = cpu_threads_binding(target.version, allocation.cores, ranks // node_count)
        return env | {
            "CUDA_VISIBLE_DEVICES": "",
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_CPU_OMP_THREADS_BIND": binding,
            "OMP_NUM_THREADS": str(min(4, max(1, len(allocation.cores) // (2 * ranks)))),
        }
    # Indices, since vLLM before 0.24 cannot read UUIDs. A container numbers its GPUs from 0.
    gpus = allocation.gpus
    indices = range(len(gpus)) if target.image_id else [gpu.index for gpu in gpus]
    return env | {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, indices)),
    }


def _network_env(scenario: Scenario, device: str) -> dict[str, str]:
    """Keeps every process on loopback.

    vLLM asks Ray for the node at VLLM_HOST_IP, so the two must agree: up to 0.32 for its executor,
    and in every release for its DP back end.
    """
    may_use_ray = scenario.uses_ray or bool(scenario.script)
    if may_use_ray and scenario.env.get("RAY_ADDRESS", "") not in ("", "local"):
        return {}  # that cluster's nodes have their addresses already
    env = {"VLLM_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo"}
    if device != "cpu":
        env["NCCL_SOCKET_IFNAME"] = "lo"
    if may_use_ray:
        env["RAY_ADDRESS"] = ""  # the shell's cluster would not run on this case's GPUs
        if scenario.env.get("VLLM_HOST_IP", LOOPBACK) == LOOPBACK:
            # Despite its name it works on Linux. Without it Ray replaces a loopback address with
            # that of the default route, and listens on every interface.
            env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return env


def _raised_timeouts(
    scenario: Scenario, target: Target, device: str
) -> Iterator[tuple[timeouts.InnerTimeout, int]]:
    """Each that would run out before the scenario's own, with the seconds that it needs."""
    topology, limits = scenario.parallel.topology, scenario.timeouts
    is_used: dict[timeouts.Use, bool] = {
        "always": True,
        "coordinator": topology.dp > 1 and scenario.entrypoint == "serve",
        "gloo": topology.world_size > 1,
        "nccl": topology.world_size > 1 and device == "cuda",
        "ray": scenario.uses_ray,
    }
    for timeout in timeouts.INNER_TIMEOUTS:
        # The timeout of a step is how vLLM finds a lost rank, which a fault puts to the test.
        if scenario.fault and not timeout.is_of_startup:
            continue
        seconds = timeout.raised_for(limits.startup, limits.stall)
        if seconds and is_used[timeout.use] and in_range(target.version, timeout.versions):
            yield timeout, seconds
