"""What vLLM's log says about the topology and the mode that it really runs."""

from dataclasses import dataclass, field

from harness.dialect import markers
from harness.dialect.prefixes import ParsedLine


@dataclass
class Evidence:
    configs: list[dict[str, str]] = field(default_factory=list)
    has_ep_argument: bool = False
    ep_sizes: set[int] = field(default_factory=set)
    all2all_managers: set[str] = field(default_factory=set)
    has_ray_dp_backend: bool = False
    has_captured_graphs: bool = False
    graph_kinds: set[str] = field(default_factory=set)
    has_turned_graphs_off: bool = False
    has_engine_come_up: bool = False

    def stated(self, setting: str) -> set[str]:
        """The values that the engines' configurations give for a setting."""
        return {config[setting] for config in self.configs if setting in config}

    def feed(self, parsed: ParsedLine) -> None:
        text = parsed.message
        if parsed.level is None and (bar := markers.GRAPH_KIND.match(text)):
            self.graph_kinds.add(bar[1])
        if parsed.level == "WARNING":
            self.has_turned_graphs_off |= markers.GRAPHS_OFF.match(text) is not None
        if parsed.level != "INFO":
            return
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
            self.has_captured_graphs = False  # profiling discards the graphs that it has captured
        elif markers.GRAPHS_CAPTURED.match(text):
            self.has_captured_graphs = True
