"""All that the harness says of one release, each beside what that release's source says."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from ci.check_versions.arguments import Computed
from ci.check_versions.release import Release
from ci.check_versions.texts import HOLE
from ci.check_versions.wording import Wordings, filled
from harness.analysis.checks.known import known_flaws
from harness.core.compat import flags, markers, model_config, options, prefixes, transfer
from harness.core.compat.timeouts import INNER_TIMEOUTS
from harness.core.compat.versions import (
    Feature,
    has,
    in_range,
    is_checked,
    sigterm_drops_timeout,
    supports_python,
)
from harness.core.plan import Allocation
from harness.core.target import Target
from harness.run import layout
from harness.run.planner import default_env, default_flags
from harness.scenario.schema import Scenario
from harness.targets.probe_script import _vocabulary


class Claim(NamedTuple):
    """A statement about a release, and whether the harness and the source each hold it true."""

    text: str
    by_harness: bool
    by_source: bool | None  # None where only running vLLM would tell


_COMMUNICATORS, _LAUNCHER = "distributed/device_communicators/", "entrypoints/**/launcher.py"
_ROUTES = "entrypoints/**/api_*.py"
# Every other marker is one that each release prints.
_MARKER_OF = {
    Feature.LOGS_ARGUMENTS: "markers.ARGUMENTS",
    Feature.LOGS_EXPERT_MAP: "markers.EXPERT_MAP",
    Feature.LOGS_ALL2ALL: "markers.ALL2ALL_MANAGER",
    Feature.LOGS_MEMORY_PROFILE: "markers.MEMORY_PROFILED",
    Feature.LOGS_DP_BACKEND: "markers.RAY_DP_BACKEND",
    Feature.GRAPH_MODES: "markers.GRAPH_KIND",
    Feature.RELOAD_WEIGHTS: "markers.WEIGHTS_RELOADED",
    Feature.PAUSE_REJECTS: "markers.REJECTED_WHILE_PAUSED",
}
# No verdict needs these, so the harness does not say which releases have them.
_UNDATED = (
    *("markers.GRAPHS_SKIPPED", "markers.GRAPH_MODE_CHANGED", "markers.CONFIG_GRAPH_MODE"),
    *("markers.RELAY", "markers.V0_DRIVER", "markers.RANK_ANNOUNCEMENTS", "the ", "waits."),
    *("markers.AT_IMPORT", "markers.ROCM", "markers.DCP_KV_CACHE"),
    *("markers.WEIGHTS_GIB", "markers.KV_CACHE_GIB"),
)
# How the source shows a feature that is not a flag, a variable or a marker.
_SIGNS: dict[Feature, Callable[[Release], bool | None]] = {
    Feature.GRAPHS_WITH_DP: lambda r: (
        "VLLM_DP_SIZE" in r.variables and not _says(r, "DP is currently not supported with CUDA")
    ),
    Feature.DRAFT_COUNTERS: lambda _: None,
    Feature.CACHE_SALT: lambda r: r.has_code(
        r"(?m)^class CompletionRequest\b.*\n(?:(?!class ).*\n)*? +cache_salt:",
        "entrypoints/**/protocol.py",
    ),
    Feature.IDLE_GAUGES: lambda r: (
        markers.KV_CACHE_USAGE in r.texts
        and r.has_code(r"outputs\[0\] = eco = EngineCoreOutputs\(\)", "v1/core/sched/scheduler.py")
        and r.has_code(r"= self\.num_gpu_blocks - 1\b", "v1/core/block_pool.py")  # the null block
    ),
    Feature.DP_RANK_HEADER: lambda r: Feature.DP_RANK_HEADER.label in r.texts,
    Feature.DCP_NAMES: lambda r: r.has_code(r'process_name \+= f"_DCP', "v1/executor/*.py"),
    Feature.KV_LEASE: lambda r: (
        transfer.ABORT_TIMEOUT not in r.variables and "vllm:prompt_tokens_by_source" in r.texts
    ),
    Feature.TOKEN_SOURCES: lambda r: "vllm:prompt_tokens_by_source" in r.texts,
    Feature.CPU_NOBIND: lambda r: "nobind" in r.texts,
    Feature.SEPARATE_DENSE_ENGINES: lambda r: _says(r, "not supported/useful for dense models"),
    Feature.RESET_WHILE_RUNNING: lambda r: r.has_code("reset_running_requests", _ROUTES),
    Feature.ENGINE_PAUSE: lambda r: r.has_code(
        r"(?s)def sleep\(.{1,2000}?self\.pause_scheduler\(", "v1/engine/core.py"
    ),
    Feature.WEIGHT_CHECKER: lambda r: r.has_code('"/weight_checker"', _ROUTES),
}
# How the source shows the cause of each known finding, and no fix for it.
_CAUSES: dict[str, Callable[[Release], bool]] = {
    "worker-killed-after-graphs-with-ep": lambda r: (
        r.has_code(r"nccl\.ncclComm(?:Destroy|Abort)\(", _COMMUNICATORS + "pynccl.py")
        and not r.has_code(r"remove_bytecode_hooks\(self\.model\)", "v1/worker/gpu/model_runner.py")
    ),
    "follower-killed-after-head": lambda r: (
        r.has_code(r"start_worker_monitor\(inline=True\)", "entrypoints/cli/serve.py")
        # Within one block, the parent's exit sets the flag that makes SIGTERM do nothing.
        and r.has_code(
            r"Parent process exited.*\n(?:.+\n)*?.*shutdown_requested\.set\(\)",
            "v1/executor/multiproc_executor.py",
        )
        and r.has_code(
            r"MessageQueue\.recv\(self\.remote_socket, timeout\)",
            _COMMUNICATORS + "shm_broadcast.py",
        )
    ),
    "engine-dead-error-on-stop": lambda r: (
        r.has_code(r"run_in_executor\(\s*None, partial\(engine_client\.shutdown", _LAUNCHER)
        and not r.has_code("stop_requested", "v1/engine/async_llm.py")
    ),
    "ray-actor-exits-with-1": lambda r: r.has_code(r"\bray\.kill\(", "**/executor/ray*.py"),
    "ray-kills-actors-of-dp-engines": lambda r: r.has_code(
        r"ray\.kill\(actor\)\n.*\n\s*ray\.util\.remove_placement_group", "v1/**/utils.py"
    ),
    "ray-actor-leaves-its-queue": lambda r: (
        r.has_code(r"\bray\.kill\(", "**/executor/ray*.py")
        and r.has_code(r"shared_memory\.unlink\(\)", _COMMUNICATORS + "shm_broadcast.py")
    ),
}
# Only with flags that the harness reserves, or outside `vllm serve`.
_OTHER_PROCESSES = ("APIServer_DPRank_", "DPSupervisor", "vllm-weight-cache", HOLE)
_ENGINE = ("engine/*.py", "v1/engine/*.py", "v1/executor/*.py")
_WRITER = ("Worker", "1")  # also a file and a line
_PYTHONS = [(3, minor) for minor in range(11, 17)]


def claims_about(release: Release, said: Wordings) -> Iterator[Claim]:
    yield from _features(release, said)
    yield from _markers(release, said)
    for topic in (_prefixes, _flags, _defaults, _launches, _timeouts, _renamings, _pythons):
        yield from topic(release)
    yield from _refusals(release)
    for flaw in known_flaws():
        is_excused = in_range(release.version, flaw.versions)
        yield Claim(f"it has the cause of {flaw.name}", is_excused, _CAUSES[flaw.name](release))


def flags_of_the_tables() -> set[str]:
    """Returns the flags that harness/core/compat names. Each must exist in some release."""
    renamed = (name.partition(".")[0] for pair in options.RENAMED for name in pair)
    return {
        *(*flags.SHORT_FLAGS.values(), *flags.RESERVED_FLAGS, *flags.MODEL_SPECIFIC_FLAGS),
        *(*flags.MULTI_RANK_FLAGS, *flags.USUAL, *(row[0] for row in flags.BY_VERSION)),
        *(*options.FORMER_VARIABLES, *options.OPPOSITES, *renamed, *options.known_flags()),
    }


def _says(release: Release, words: str) -> bool:
    return any(words in text for text in release.texts)


def _features(release: Release, said: Wordings) -> Iterator[Claim]:
    for feature in Feature:
        shown: bool | None
        if feature in _MARKER_OF:
            shown = bool(said[_MARKER_OF[feature]])
        elif feature in _SIGNS:
            shown = _SIGNS[feature](release)
        else:
            shown = feature.label[2:] in release.flags or feature.label in release.variables
        yield Claim(f"it has {feature.label}", has(release.version, feature), shown)
    yield Claim(
        "with several API servers, SIGTERM loses --shutdown-timeout",
        sigterm_drops_timeout(release.version, api_servers=2),
        "shutdown-timeout" in release.flags and "setup_server" in release.handling_sigterm,
    )


def _markers(release: Release, said: Wordings) -> Iterator[Claim]:
    for name, words in said.items():
        if name not in _MARKER_OF.values() and not name.startswith(_UNDATED):
            yield Claim(f"{name} matches something", True, bool(words))
    # The judge compares these with the scenario's.
    needed = {"tensor_parallel_size", "pipeline_parallel_size", "enforce_eager", "device_config"}
    shown = (dict(markers.CONFIG_SETTING.findall(filled(text))) for text in release.texts)
    yield Claim("the engine's config shows the topology", True, any(needed <= {*s} for s in shown))
    is_stated = _says(release, "decode_context_parallel_size=" + HOLE + ", ")
    is_logged = is_stated or bool(said["markers.DCP_KV_CACHE"])
    yield Claim("it logs its DCP size", has(release.version, Feature.DCP), is_logged)
    for name, metric in vars(markers).items():
        if name.endswith("_METRIC"):  # Prometheus adds the ending to a counter
            is_there = bool({metric, metric.removesuffix("_total")} & release.texts)
            is_new = metric == markers.PROMPT_TOKEN_SOURCES_METRIC
            is_due = not is_new or has(release.version, Feature.TOKEN_SOURCES)
            yield Claim(f"it has the metric {metric}", is_due, is_there)


def _prefixes(release: Release) -> Iterator[Claim]:
    # What comes first in these is a colour, or a prefix of the user's.
    heads = [filled(text.lstrip(HOLE), _WRITER) for text in release.texts if " pid=" in text]
    records = [text.lstrip(HOLE) for text in release.texts if text.endswith("] said")]
    records = [filled(record, _WRITER) for record in records]
    is_named = any(prefixes.parse_line(head)[0][:2] == ("Worker", 1) for head in heads)
    yield Claim("a line's prefix gives a name and a pid", True, is_named)
    is_read = any(prefixes.parse_line(line)[0][3:5] == ("INFO", "said") for line in records)
    yield Claim("a record's head gives its level", True, is_read)
    for name in sorted(release.process_names):
        if not name.startswith(_OTHER_PROCESSES):
            is_known = prefixes.parse_name(filled(name)) is not None
            yield Claim(f"a process is called {filled(name)}", is_known, True)


def _flags(release: Release) -> Iterator[Claim]:
    probed = {
        name for names in _vocabulary(str(release.folder / "vllm")).values() for name in names
    }
    for name, flag in release.flags.items():
        is_known = name in probed and flags.canonical_flag(name) == name
        yield Claim(f"--{name} is a flag of its own", is_known, True)
        if is_checked(release.version):
            is_listed = name in options.known_flags()
            yield Claim(f"{name} belongs in core/compat/known_flags.txt", is_listed, True)
        if flag.short:
            is_known = flags.canonical_flag(f"-{flag.short}") == name
            yield Claim(f"-{flag.short} means --{name}", is_known, True)
    for name in release.variables:
        if name.startswith("VLLM_"):
            yield Claim(f"{name} is a variable", name in probed, True)


def _defaults(release: Release) -> Iterator[Claim]:
    version = release.version
    for name, value in [*flags.USUAL.items(), *(row[:2] for row in flags.BY_VERSION)]:
        if flag := release.flags.get(name):
            shown = None if isinstance(flag.default, Computed) else flag.default == value
            is_default = flags.is_default(name, value, version)
            yield Claim(f"--{name} is {value!r} by default", is_default, shown)
    for name, flag in release.flags.items():
        if "auto" in flag.choices:
            shown = None if isinstance(flag.default, Computed) else flag.default in ("auto", None)
            is_default = flags.is_default(name, "auto", version)
            yield Claim(f"--{name} is left to vLLM by default", is_default, shown)
        # Only these releases dump all of their arguments.
        if isinstance(flag.default, bool) and not has(version, Feature.LOGS_ARGUMENTS):
            is_off = flags.is_unset(name, False, version)
            yield Claim(f"--{name} is off by default", is_off, not flag.default)


def _launches(release: Release) -> Iterator[Claim]:
    """Checks the flags and variables that the harness adds, for the largest case that fits."""
    version = release.version
    parallel = {"tp": 2, "pp": 2, "dp": 1 + has(version, Feature.DATA_PARALLEL)}
    parallel["ep"] = has(version, Feature.EXPERT_PARALLEL)
    scenario = Scenario.model_validate({"model": "any", "parallel": parallel, "outputs": {}})
    topology, target = scenario.parallel.topology, Target(version, version, "", "", {})
    counts = {Feature.HEADLESS_DP: topology.dp, Feature.NODE_RANKS: topology.world_size}
    nodes = [1, *(count for feature, count in counts.items() if has(version, feature))]
    passed: set[str] = set()
    for device, count in product(("cuda", "cpu"), nodes):
        allocation = Allocation(device, [], [0], [1, 2, 3], "name")
        passed |= {*default_flags(scenario, target, allocation, "eager")}
        passed |= {*layout.node_flags(count - 1, count, topology, allocation)}
        env = default_env(scenario, target, allocation, count)
        passed |= {name for name in env if name.startswith("VLLM_")}
    for name in sorted(passed):
        is_there = name in release.flags or name in release.variables
        yield Claim(f"it takes {name}, which the harness sets", True, is_there)


def _timeouts(release: Release) -> Iterator[Claim]:
    """Checks vLLM's own timeouts. Those of torch and Ray are not in its source."""
    for timeout in INNER_TIMEOUTS:
        name, is_raised = timeout.name, in_range(release.version, timeout.versions)
        if timeout.flag:
            flag = release.flags.get(timeout.flag)
            yield Claim(f"it has the timeout {name}", is_raised, flag is not None)
            default = flag.default if flag else None  # None leaves it to torch
        elif name.startswith("VLLM_"):
            # A variable can outlast the code that read it.
            is_read = name in release.variables and release.has_code(name, *_ENGINE)
            yield Claim(f"it has the timeout {name}", is_raised, is_read)
            default = release.variables.get(name)
        else:
            continue
        if is_raised and default is not None and not isinstance(default, Computed):
            is_same = str(default) == str(timeout.default)
            yield Claim(f"{name} is {timeout.default} by default", True, is_same)


def _renamings(release: Release) -> Iterator[Claim]:
    for backend in sorted({*options.REMOVED, *release.removed_all2all}):
        is_gone = in_range(release.version, options.REMOVED.get(backend, "<0"))
        shown = backend in release.removed_all2all
        yield Claim(f"the all-to-all back end {backend} is removed", is_gone, shown)
    for pair in (*options.RENAMED, options.OPPOSITES):
        is_there = any(name.partition(".")[0] in release.flags for name in pair)
        yield Claim(f"it has --{pair[0]} or --{pair[1]}", True, is_there)


def _refusals(release: Release) -> Iterator[Claim]:
    """Checks that vLLM makes each refusal of compat/model_config.py, and under no condition."""
    in_method, allowed = r"\n {8}", model_config.ALLOW_LONG
    for what, is_refused, code in (
        (
            "heads that TP does not divide",
            True,
            in_method + r"if total_num_attention_heads % tensor_parallel_size != 0:\s+raise",
        ),
        (
            "EP without experts",
            has(release.version, Feature.EXPERT_PARALLEL),
            in_method
            + r"if parallel_config.enable_expert_parallel:\s+self._verify_with_expert_par",
        ),
        (
            "DCP over more ranks than hold one KV head",
            has(release.version, Feature.DCP_NAMES),  # before, only MLA had DCP at all
            r"max_dcp_size = ",
        ),
        (
            f"a max-model-len beyond the context without {allowed}",
            True,
            rf"if envs.{allowed}:\n(?:.+\n){{1,4}} +else:\s+raise ValueError",
        ),
    ):
        shown = release.has_code(code, "config.py", "config/*.py")
        yield Claim(f"it refuses {what}", is_refused, shown)


def _pythons(release: Release) -> Iterator[Claim]:
    """Checks the Python versions. Where vLLM sets no upper bound, torch's wheels do."""
    for python in _PYTHONS:
        name, claimed = "{}.{}".format(*python), supports_python(release.version, python)
        is_allowed = name in SpecifierSet(release.requires_python)
        is_open = is_allowed and not claimed and "<" not in release.requires_python
        yield Claim(f"it runs on Python {name}", claimed, None if is_open else is_allowed)
