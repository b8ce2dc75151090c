"""The one reader of a run's lines and process events."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from harness.analysis.logs.findings import Finding, FindingList
from harness.analysis.logs.reader import FindingReader
from harness.analysis.logs.roster import Process, Roster
from harness.analysis.logs.rules import RuleBook
from harness.analysis.logs.timeline import Timeline
from harness.core.compat import gpu_faults, markers, ray
from harness.core.compat.prefixes import ParsedLine, parse_line
from harness.core.compat.steps import StepMarker
from harness.core.recording.format import AnyEvent, EventKind, Line


@dataclass(frozen=True)
class Exit:
    """The end of a process that vLLM cannot do without."""

    process: Process
    time: float
    code: int | None  # negative for a signal; None where the kernel did not tell
    is_oom: bool = False  # the kernel's OOM killer took it


class Detector:
    """Collects errors, exits, ranks and progress from lines and events.

    A run feeds it live to decide when to stop, and the judge replays the recording into it.
    """

    def __init__(self, roster: Roster, rules: RuleBook, timeline: Timeline | None = None) -> None:
        self.roster = roster
        self.evidence = TopologyEvidence()
        self.timeline = timeline or Timeline()
        self.exits: list[Exit] = []  # of the processes that vLLM cannot do without
        self.reloads: list[tuple[Process, float]] = []  # who has logged one, and when
        self.has_crashed = False  # meaningful only until the server is asked to stop
        self.has_fatal_error = False  # in the log
        self.rules = rules
        self.on_step: Callable[[Process, StepMarker, ParsedLine], None] | None = None
        self._findings = FindingList()
        self._readers: dict[Process, FindingReader] = {}

    @property
    def detectors(self) -> list["Detector"]:
        """That of each server, of which there are several only with roles."""
        return [self]

    @property
    def findings(self) -> list[Finding]:
        return self._findings.all()

    def feed_line(self, line: Line) -> Process:
        """Returns the process that the line belongs to."""
        for part in parse_line(line.text):
            process = self.roster.see_line(line, part)
            self.evidence.feed(part, process)
            if part.level == "INFO" and markers.WEIGHTS_RELOADED.match(part.message):
                self.reloads.append((process, line.time))
            reader = self._readers.get(process)
            if reader is None:
                reader = FindingReader(process, self.rules, self._findings, self.timeline)
                self._readers[process] = reader
            if (step := self.timeline.feed(line, part)) and self.on_step:
                self.on_step(process, step, part)
            reader.feed(line, part)
            self.has_fatal_error |= reader.has_fatal
            self.has_crashed |= reader.has_fatal
        return process

    def feed_event(self, event: AnyEvent) -> None:
        if EventKind.SPAWNED.matches(event):
            self.roster.get(event.fields["node"], event.fields["pid"]).is_top = True
        elif EventKind.RAY_START.matches(event):
            self.roster.get(event.fields["node"], event.fields["pid"]).daemon = ray.START
        elif EventKind.PROCESS.matches(event):
            self.roster.see_process(
                event.fields["node"],
                event.fields["pid"],
                event.fields["ppid"],
                event.fields["title"],
            )
        elif EventKind.DRIVER.matches(event):
            self.roster.get(event.fields["node"], event.fields["pid"]).drives = event.fields[
                "engine"
            ]
        elif EventKind.EXIT.matches(event):
            process = self.roster.get(event.fields["node"], event.fields["pid"])
            process.has_exited = True
            if process.is_vital:
                self.exits.append(
                    Exit(process, event.time, event.fields["code"], "oom" in event.fields)
                )
                self.has_crashed = True
        elif EventKind.GPU_EVENT.matches(event):
            self.has_crashed |= gpu_faults.is_of_hardware(event.fields)


@dataclass
class CapturedGraphs:
    """The CUDA graphs of one process, without those that it has since discarded."""

    is_finished: bool = False
    kinds: set[str] = field(default_factory=set)
    # Memory profiling captures graphs in the same words, and then discards them.
    is_after_profiling: bool = False


@dataclass
class TopologyEvidence:
    """What vLLM's log says about the topology and the mode that it really runs."""

    configs: list[dict[str, str]] = field(default_factory=list)
    has_ep_argument: bool = False
    ep_sizes: set[int] = field(default_factory=set)
    dcp_sizes: set[int] = field(default_factory=set)  # by which the KV cache was multiplied
    all2all_managers: set[str] = field(default_factory=set)
    has_ray_dp_backend: bool = False
    captures: dict[Process, CapturedGraphs] = field(
        default_factory=lambda: defaultdict(CapturedGraphs)
    )
    changed_graph_modes: set[str] = field(default_factory=set)  # by a worker, from the configured
    has_profiled_memory: bool = False
    has_engine_come_up: bool = False
    _has_kv_cache: bool = False

    def stated(self, setting: str) -> set[str]:
        """The values that the engines' configurations give for a setting."""
        return {config[setting] for config in self.configs if setting in config}

    def feed(self, parsed: ParsedLine, process: Process) -> None:
        text = parsed.message
        if parsed.level is None and (bar := markers.GRAPH_KIND.match(text)):
            self.captures[process].kinds.add(bar[1])
        elif parsed.level == "WARNING":
            if markers.GRAPHS_SKIPPED.match(text):
                self.changed_graph_modes.add("NONE")
            elif changed := markers.GRAPH_MODE_CHANGED.search(text):
                self.changed_graph_modes.add(changed[1])
        elif parsed.level == "INFO":
            self._read_info(text, process)

    def _read_info(self, text: str, process: Process) -> None:
        self.has_engine_come_up |= markers.ENGINE_UP.match(text) is not None
        if markers.ENGINE_CONFIG.match(text):
            # Nested settings, such as a draft model's, repeat some names further on.
            config = dict(reversed(markers.CONFIG_SETTING.findall(text)))
            if mode := markers.CONFIG_GRAPH_MODE.search(text):
                config["cudagraph_mode"] = mode[1]
            if config not in self.configs[-8:]:
                self.configs.append(config)
        elif markers.ARGUMENTS.match(text):
            self.has_ep_argument |= markers.EP_ARGUMENT in text
        elif found := markers.EXPERT_MAP.match(text):
            self.ep_sizes.add(int(found["size"]))
        elif found := markers.DCP_KV_CACHE.match(text):
            self.dcp_sizes.add(int(found[1]))
        elif found := markers.ALL2ALL_MANAGER.match(text):
            self.all2all_managers.add(found[1])
        elif markers.RAY_DP_BACKEND.match(text):
            self.has_ray_dp_backend = True
        elif markers.MEMORY_PROFILED.match(text):
            self.has_profiled_memory = True
            self.captures[process] = CapturedGraphs(is_after_profiling=True)
        elif markers.KV_CACHE_SIZED.match(text):
            self._has_kv_cache = True
        elif markers.GRAPHS_CAPTURED.match(text):
            self.captures[process].is_finished = True
            if not self.has_profiled_memory:  # before 0.9.1 only the KV cache's size tells
                self.captures[process].is_after_profiling |= self._has_kv_cache
