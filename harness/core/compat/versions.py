"""Which vLLM release has what."""

import re
from enum import Enum

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

# The releases against whose source `python -m ci.check_versions` has checked this package.
OLDEST_CHECKED, NEWEST_CHECKED = "0.6.0", "0.36.0"
CPU_RELEASE = "0.19.1"  # the default on the CPU, where its MoE runs with data parallelism
_NEWEST = Version("9999")

# The dependencies whose versions most often decide whether a bug shows.
USUAL_SUSPECTS = re.compile(r"torch|.*nccl.*|transformers|triton|flashinfer-python|ray")


class Feature(Enum):
    """Something that only later releases have. Its value is the first of them, and a label."""

    EXPERT_PARALLEL = "0.8.0", "--enable-expert-parallel"
    DATA_PARALLEL = "0.8.3", "--data-parallel-size"
    GRAPHS_WITH_DP = "0.9.1", "CUDA graphs with data parallelism"
    HEADLESS_DP = "0.9.0", "--headless"
    LOGS_ARGUMENTS = "0.9.0", "the `non-default args` line"
    LOGS_ALL2ALL = "0.9.0", "the `all2all manager` line"
    LOGS_MEMORY_PROFILE = "0.9.1", "the `Available KV cache memory` line"
    LOGS_DP_BACKEND = "0.9.1", "the `ray-based data parallel backend` line"
    LOGS_EXPERT_MAP = "0.10.2", "the `Expert parallelism is enabled` line"
    DRAFT_COUNTERS = "0.10.0", "counters of speculation that keep up with its tokens"
    CACHE_SALT = "0.10.0", "`cache_salt` in completions"
    RUNNER = "0.10.1", "--runner"
    GRAPH_MODES = "0.10.1", "a choice of piecewise and full CUDA graphs"
    KV_CACHE_BYTES = "0.10.2", "--kv-cache-memory-bytes"
    IDLE_GAUGES = "0.10.2", "gauges that every step sets, also one without outputs"
    DCP = "0.10.2", "--decode-context-parallel-size"
    DCP_NAMES = "0.11.1", "the DCP rank in a worker's name"
    NODE_RANKS = "0.11.1", "--nnodes"
    DP_RANK_HEADER = "0.11.1", "X-data-parallel-rank"
    CPU_NOBIND = "0.11.1", "VLLM_CPU_OMP_THREADS_BIND=nobind"
    SEPARATE_DENSE_ENGINES = "0.14.0", "DP engines of a dense model that know of no other"
    TOKEN_SOURCES = "0.16.0", "a count of prompt tokens by their source"
    KV_LEASE = "0.22.0", "`kv_lease_duration`"
    EXTERNAL_LB = "0.9.2", "--data-parallel-rank"
    HYBRID_LB = "0.10.0", "--data-parallel-hybrid-lb"
    SHUTDOWN_TIMEOUT = "0.18.0", "--shutdown-timeout"
    WORKER_GRACE = "0.24.0", "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS"

    @property
    def since(self) -> str:
        return self.value[0]

    @property
    def label(self) -> str:
        return self.value[1]


def has(version: str, feature: Feature) -> bool:
    return _comparable(version) >= Version(feature.since)


def is_checked(version: str) -> bool:
    """Whether a vLLM is no newer than those whose log and metrics have been checked."""
    return _comparable(version) <= Version(NEWEST_CHECKED)


def in_range(version: str, versions: str) -> bool:
    """Whether a version is in a range. A post-release counts as its release unless one is named."""
    comparable = _comparable(version, keeps_post="post" in versions)
    return SpecifierSet(versions).contains(comparable, prereleases=True)


def reuses_address(version: str) -> bool:
    """Whether it sets SO_REUSEADDR on its HTTP port. ZeroMQ and torch always do on theirs."""
    return not in_range(version, ">=0.6.2,<0.6.4")


def sigterm_drops_timeout(version: str, api_servers: int) -> bool:
    """Whether it honours --shutdown-timeout only after SIGINT, as some with several API servers do.

    A handler meant for startup replaces their SIGTERM handler, so engines get 5 s and SIGKILL.
    """
    return api_servers > 1 and in_range(version, ">=0.18,<0.22")


def cpu_threads_binding(version: str, cores: list[int], ranks: int) -> str:
    """A VLLM_CPU_OMP_THREADS_BIND that works with fewer NUMA nodes than ranks."""
    if not has(version, Feature.CPU_NOBIND):
        return "|".join(["all"] * ranks)
    if in_range(version, "==0.20.*"):  # raises IndexError on "nobind"
        return "|".join(str(cores[rank % len(cores)]) for rank in range(ranks))
    return "nobind"


def supports_python(version: str, python: tuple[int, int]) -> bool:
    first_release = {(3, 13): "0.10.2", (3, 14): "0.20.0"}.get(python)
    return python <= (3, 12) or bool(first_release and in_range(version, f">={first_release}"))


def _comparable(version: str, keeps_post: bool = False) -> Version:
    try:
        parsed = Version(version)
    except InvalidVersion:
        return _NEWEST
    # A checkout without tags calls itself 0.1.devN, and is most likely a recent main.
    if parsed.is_devrelease and parsed < Version("0.2"):
        return _NEWEST
    # Post-releases and local builds (+cpu, +cu129) behave as their release does.
    return Version(parsed.public if parsed.is_prerelease or keeps_post else parsed.base_version)
