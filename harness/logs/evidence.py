"""What vLLM's log says about the topology and the mode that it really runs."""

from dataclasses import dataclass, field

from harness.dialect import markers
from harness.dialect.prefixes import ParsedLine


@dataclass
class Evidence:
    configs: list[dict[str, str]] = field(default_factory=list)
    has_ep_argument: bool = False
    ep_sizes: set[int] = field(default_factory=set)
    has_captured_graphs: bool = False
    graph_kinds: set[str] = field(default_factory=set)
    has_engine_come_up: bool = False
    _has_kv_cache: bool = False

    def feed(self, parsed: ParsedLine) -> None:
        text = parsed.message
        if parsed.level is None and (bar := markers.GRAPH_KIND.match(text)):
            self.graph_kinds.add(bar[1])
        if parsed.level != "INFO":
            return
        self.has_engine_come_up |= markers.ENGINE_UP.match(text) is not None
        if markers.ENGINE_CONFIG.match(text):
            # Nested settings, such as a draft model's, repeat some names further on.
            config = dict(reversed(markers.CONFIG_SETTING.findall(text)))
            if config not in self.configs[-8:]:
                self.configs.append(config)
        elif markers.ARGUMENTS.match(text):
            self.has_ep_argument |= markers.EP_ARGUMENT in text
        elif found := markers.EXPERT_MAP.match(text):
            self.ep_sizes.add(int(found["size"]))
        elif markers.KV_CACHE_SIZED.match(text):
            self._has_kv_cache = True
        elif markers.GRAPHS_CAPTURED.match(text):
            # Memory profiling, which comes before the KV cache, captures graphs that it discards.
            self.has_captured_graphs |= self._has_kv_cache
