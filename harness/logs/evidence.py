"""What vLLM's log says about the topology and the mode that it really runs."""

from collections import defaultdict
from dataclasses import dataclass, field

from harness.dialect import markers
from harness.dialect.prefixes import ParsedLine
from harness.logs.roster import Process


@dataclass
class Capture:
    """One process's CUDA graphs, without those that it has since discarded."""

    is_finished: bool = False
    kinds: set[str] = field(default_factory=set)
    # Memory profiling captures graphs in the same words, and then discards them.
    is_after_profiling: bool = False


@dataclass
class Evidence:
    configs: list[dict[str, str]] = field(default_factory=list)
    has_ep_argument: bool = False
    ep_sizes: set[int] = field(default_factory=set)
    all2all_managers: set[str] = field(default_factory=set)
    has_ray_dp_backend: bool = False
    captures: dict[Process, Capture] = field(default_factory=lambda: defaultdict(Capture))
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
        elif found := markers.ALL2ALL_MANAGER.match(text):
            self.all2all_managers.add(found[1])
        elif markers.RAY_DP_BACKEND.match(text):
            self.has_ray_dp_backend = True
        elif markers.MEMORY_PROFILED.match(text):
            self.has_profiled_memory = True
            self.captures[process] = Capture(is_after_profiling=True)
        elif markers.KV_CACHE_SIZED.match(text):
            self._has_kv_cache = True
        elif markers.GRAPHS_CAPTURED.match(text):
            self.captures[process].is_finished = True
            if not self.has_profiled_memory:  # before 0.9.1 only the KV cache's size tells
                self.captures[process].is_after_profiling |= self._has_kv_cache
