"""The log lines in which vLLM prints its settings, and the back ends that it chose."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from harness.core.compat.markers import ENGINE_CONFIG
from harness.core.text import ANSI_ESCAPE

_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|<[^<>]*>|[()\[\]{},=:]|[^'"<()\[\]{},=:]+|."""
)

_NAME = r"(?:AttentionBackendEnum\.|_Backend\.)?'?([\w/+-]+(?: [\w/+-]+)??)'?"
# Each pattern's groups, joined, are the value.
BACK_ENDS = {
    name: re.compile(pattern)
    for name, pattern in {
        "attention": rf"Using (?!.* MoE ){_NAME} (?:attention backend|backend(?: on V1 .*)?\.?$)",
        "flash_attention": r"Using FlashAttention version (\d+)",
        "mla_prefill": r"Using (\w+) MLA prefill backend",
        "moe": r"Using '?([\w ]+?)'? (?:\w+ MoE backend|backend for \w+ MoE)",
        "linear_kernel": r"(?:Using|Selected) (\w+LinearKernel) for ",
        "all2all": r"Using (\w+) all2all manager",
        "all_reduce": r"Using \[([^\]]*)\] all-reduce backends .{0,30}for group '([a-z]+)",
        "distributed": r"distributed_init_method=\S+ backend=(\w+)",
        "nccl": r"vLLM is using nccl==([\d.]+)",
        "sampler": r"Using (\w+) for top-p & top-k sampling",
        "model_runner": r"[Uu]sing (?:the )?(V\d) [Mm]odel [Rr]unner",
        "kv_layout": r"Using (\w+) KV cache layout",
        "async_scheduling": r"Asynchronous scheduling is (\w+)",
        "max_num_batched_tokens": r"Chunked prefill is enabled with max_num_batched_tokens=(\d+)",
        "sampling_defaults": r"Using default chat sampling params from model: (\{[^}]*\})",
    }.items()
}
_REVISED = "async_scheduling"  # a platform can overrule what the front end has announced
_HINT = re.compile(r"[Uu]sing |Selected |backend=|scheduling is|Chunked|KV cache size|concurrency")
_KV_TOKENS = re.compile(r"KV cache size: (\d[\d,]{0,20}) tokens")
# The V0 engine counts blocks, whose size only this line gives away.
_CONCURRENCY = re.compile(
    r"Maximum concurrency for (\d[\d,]{0,20}) tokens per request: (\d+\.\d+)x"
)
_ENUM = re.compile(r"<\w+\.(\w+): [^>]*>")
_OF_ONE_LAUNCH = re.compile(r"^(?:model|tokenizer|served_model_name)$|(?:_dir|_path|_id|_port)$")
_OTHER_NAMES = {"flashattention": "flashattn", "triton": "tritonattn"}
_LONGEST_LINE, _DEEPEST = 50_000, 6


def tokens_of(text: str) -> list[str]:
    """Splits settings as vLLM prints them, `a=1, b=B(c=2), d={'e': <E.F: 3>}`, into tokens."""
    return _TOKEN.findall(text)


def entries_of(tokens: list[str]) -> Iterator[list[str]]:
    """Groups tokens at top-level commas. A bracket that closes the list is the last entry."""
    entry: list[str] = []
    depth = 0
    for token in filter(None, map(str.strip, tokens)):
        depth += (token in "([{") - (token in ")]}")
        if depth < 0:
            yield from (entry, [token])
            return
        if token == "," and depth == 0:
            yield entry
            entry = []
        else:
            entry.append(token)
    yield entry


@dataclass
class Choices:
    """The settings and back ends that vLLM says it chose, and the size of its KV cache."""

    settings: dict[str, str] = field(default_factory=dict)
    kv_tokens: int | None = None  # of the engine that has the fewest


def choices_in(lines: Iterable[str]) -> Choices:
    chosen: dict[str, set[str]] = {}
    config: dict[str, str] = {}
    sizes, estimates = [], []
    for line in lines:
        if not config and (found := ENGINE_CONFIG.search(line)):
            config = dict(_settings(tokens_of(line[found.end() : _LONGEST_LINE].strip())))
        elif _HINT.search(line):
            line = ANSI_ESCAPE.sub("", line[:_LONGEST_LINE]).rstrip()
            for name, pattern in BACK_ENDS.items():
                if found := pattern.search(line):
                    value = " for ".join(found.groups()).replace("'", "")
                    earlier = set() if name == _REVISED else chosen.get(name, set())
                    chosen[name] = earlier | {value}
            if found := _KV_TOKENS.search(line):
                sizes.append(_number(found[1]))
            if found := _CONCURRENCY.search(line):
                estimates.append(round(_number(found[1]) * float(found[2])))
    settings = {name: "; ".join(sorted(values)) for name, values in chosen.items()}
    return Choices(config | settings, min(sizes or estimates, default=None))


def plain(value: str) -> str:
    """Normalises a value, since versions spell one choice in several ways."""
    word = re.sub(r"[\s_'\"]", "", value.lower()).replace("true", "1").replace("false", "0")
    return _OTHER_NAMES.get(word, word)


def _number(text: str) -> int:
    return int(text.replace(",", ""))


def _settings(tokens: list[str], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Flattens `a=1, b=B(c=2), d={'e': 3}` into the names `a`, `b.c` and `d.e` with values."""
    for entry in entries_of(tokens):
        if len(entry) < 3 or entry[1] not in "=:":
            continue
        name, value = prefix + entry[0].strip("'\""), entry[2:]
        opening = next((place for place, token in enumerate(value[:2]) if token in "({"), None)
        is_nested = opening is not None and name.count(".") < _DEEPEST
        inner = list(_settings(value[(opening or 0) + 1 : -1], f"{name}.")) if is_nested else []
        if inner:
            yield from inner
        elif not _OF_ONE_LAUNCH.search(name):
            text = "".join(value).replace(",", ", ").replace("'", "").replace('"', "")
            yield name, _ENUM.sub(r"\1", text) or "''"
