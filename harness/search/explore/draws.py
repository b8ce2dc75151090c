"""Set-ups and sequences of requests around a scenario, drawn by hypothesis."""

import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import hypothesis
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir

from harness.core.cache import cache_folder
from harness.core.compat.flags import GRAPH_MODES
from harness.core.pooling import SCORE
from harness.core.topology import Topology
from harness.scenario.load import AROUND_CAPTURE_SIZES, for_api
from harness.scenario.schema import Scenario
from harness.scenario.writing import Keys

RequestSequence = list[Keys]  # patterns of a `load`
_T = TypeVar("_T")
_SURE_CONTEXT = 512  # which any language model has
_SURE_ENCODER_CONTEXT = 128
_BLOCK_SIZES = (16, 128)  # vLLM's defaults on a GPU and on the CPU
_LARGEST_BURST, _MOST_TOKENS_IN_A_BURST = 1025, 16_384
_ANSWERS = (1, 2, 3, 8, 17)
_ANSWERS_TO_HANG_UP_ON = (16, 33)
_GAPS = (0.05, 0.3, 1.5)  # a DP engine pauses at once, and a rank stops polling after a second
_LONGEST_SEQUENCE = 4
_SPARES = 3  # drawn for each sequence that is sent
_WIDEST_CHOICE = 100


@dataclass(frozen=True)
class SetUp:
    """The topology and the mode of one server."""

    topology: Topology
    mode: str
    role: str | None = None  # whose servers have them

    def __str__(self) -> str:
        return f"{self.topology}, {self.mode}" + (f" in {self.role}" if self.role else "")


def set_ups(own: SetUp, has_graphs: bool, has_experts: bool, seed: str) -> list[SetUp]:
    """Returns `own`, and then set-ups with each size at 1, half, the same or twice its own.

    Not all of them are valid.
    """

    def around(size: int) -> st.SearchStrategy[int]:
        return st.sampled_from([*dict.fromkeys((size, 1, max(1, size // 2), 2 * size))])

    topology = own.topology
    sizes = map(around, (topology.dp, topology.tp, topology.pp))
    topologies = st.builds(Topology, *sizes, st.booleans() if has_experts else st.just(False))
    modes = st.sampled_from(["eager", "graph", *GRAPH_MODES] if has_graphs else ["eager"])
    others = [*dict.fromkeys(_drawn(st.builds(SetUp, topologies, modes), 300, seed))]
    if topology.dcp > 1:  # only then is the model known to allow it
        with_dcp = (replace(x.topology, dcp=topology.dcp_for(x.topology.tp)) for x in others)
        others = [*dict.fromkeys([*others, *map(SetUp, with_dcp, (x.mode for x in others))])]
    random.Random(seed).shuffle(others)  # hypothesis begins with the plainest
    return [own, *(other for other in others if other != own)]


def sequences(scenario: Scenario, can_pin: bool, count: int, seed: str) -> list[RequestSequence]:
    """Draws sequences of load patterns.

    Each pattern has a seed of its own, so it sends the same prompts wherever it stands.
    """
    sequence = st.lists(patterns(scenario, can_pin), min_size=1, max_size=_LONGEST_SEQUENCE)
    chance = random.Random(seed)
    drawn = [*{repr(one): one for one in _drawn(sequence, _SPARES * count, seed)}.values()]
    chance.shuffle(drawn)  # hypothesis gives near twins in a row, and only the first may be sent
    return with_own_seeds(_novel_first(drawn)[:count], scenario, chance)


def with_own_seeds(
    drawn: list[RequestSequence], scenario: Scenario, chance: random.Random
) -> list[RequestSequence]:
    sampling = scenario.load[0].sampling
    own = {"sampling": sampling} if sampling else {}
    return [[load | own | {"seed": chance.getrandbits(32)} for load in one] for one in drawn]


def _novel_first(drawn: list[RequestSequence]) -> list[RequestSequence]:
    """Orders sequences so that every pattern meets every batch size early."""
    met: Counter[tuple[str, int]] = Counter()
    rounds = []
    for sequence in drawn:
        pairs = [(load["pattern"], load["requests"]) for load in sequence]
        rounds.append(min(met[pair] for pair in pairs))
        met.update(pairs)
    return [drawn[place] for place in sorted(range(len(drawn)), key=rounds.__getitem__)]


@st.composite
def patterns(draw: st.DrawFn, scenario: Scenario, can_pin: bool) -> Keys:
    kinds = ["burst", "disconnect", "waves", "disconnect", "burst", "shared_prefix"]
    if api := scenario.pooling_api:
        kinds = [kind for kind in kinds if kind != "disconnect"]
    elif can_pin and scenario.parallel.dp > 1:
        kinds.append("one_rank")
    kind = draw(st.sampled_from(kinds))
    context = context_of(scenario)
    answers: tuple[int, ...] = _ANSWERS_TO_HANG_UP_ON if kind == "disconnect" else _ANSWERS
    if context <= 2 * max(answers):
        kind, answers = "burst", (1,)
    output, requests = draw(st.sampled_from(answers)), draw(_any_of(_sizes(scenario)))
    lengths = _lengths(scenario, context if api else context - output)
    affordable = [n for n in lengths if n * (requests - 1) <= _MOST_TOKENS_IN_A_BURST]
    prompt = draw(st.sampled_from(affordable))
    load: Keys = {"pattern": kind, "requests": requests}
    if kind == "shared_prefix":
        load["prefix_tokens"], prompt = max(1, prompt - 1), 1
    elif kind == "waves":
        load |= {"waves": 2, "idle": draw(st.sampled_from(_GAPS))}
    elif kind == "one_rank":
        load["dp_rank"] = draw(_any_of([*range(scenario.parallel.dp)]))
    return for_api(load | {"prompt_tokens": prompt, "output_tokens": output}, api)


def _any_of(values: list[int]) -> st.SearchStrategy[int]:
    """Samples from `values`, in lists short enough for hypothesis to draw reproducibly.

    In a wider choice, it favours the numbers in whichever modules are imported.
    """
    if len(values) <= _WIDEST_CHOICE:
        return st.sampled_from(values)
    return st.sampled_from([values[::2], values[1::2]]).flatmap(_any_of)


def context_of(scenario: Scenario) -> int:
    own = max(load.tokens_per_request for load in scenario.load)
    sure = _SURE_ENCODER_CONTEXT if scenario.pooling_api else _SURE_CONTEXT
    context = _number(scenario, "max-model-len") or max(sure, own)
    # A template of unknown length goes around a pair.
    return context // 2 if scenario.pooling_api == SCORE else context


def _sizes(scenario: Scenario) -> list[int]:
    """Returns the batch sizes around the edges of captured graphs and of a full engine."""
    config = scenario.flags.get("compilation-config")
    captured: Any = config.get("cudagraph_capture_sizes") if isinstance(config, dict) else None
    captured = captured or scenario.flags.get("cudagraph-capture-sizes")
    edges = [_number(scenario, "max-num-seqs"), *(captured if isinstance(captured, list) else ())]
    own = [*AROUND_CAPTURE_SIZES, 7, 15, *_around(edges)]
    # The balancer deals a burst out, so an engine meets an edge at a multiple of it.
    spread = [size * scenario.parallel.dp for size in (8, 16, 32)]
    return sorted({size for size in (*own, *_around(spread)) if size <= _LARGEST_BURST})


def _lengths(scenario: Scenario, longest: int) -> list[int]:
    """Returns the prompt lengths around a full block, a step's token budget and the context."""
    blocks = [own] if (own := _number(scenario, "block-size")) else _BLOCK_SIZES
    budget = _number(scenario, "max-num-batched-tokens")
    edges = [*(block * n for block in blocks for n in (1, 2)), budget, longest]
    return sorted({length for length in (1, 2, *_around(edges)) if length <= max(1, longest)})


def _around(edges: Iterable[Any]) -> list[int]:
    return [e + step for e in edges if type(e) is int and e > 1 for step in (-1, 0, 1)]


def _number(scenario: Scenario, flag: str) -> int:
    value = scenario.flags.get(flag)
    return value if type(value) is int and value > 0 else 0


def generating(count: int) -> hypothesis.settings:
    """Gives settings that shrink no example, which would take a server for each try."""
    set_hypothesis_home_dir(cache_folder() / "hypothesis")
    return hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )


def _drawn(strategy: st.SearchStrategy[_T], count: int, seed: str) -> list[_T]:
    found: list[_T] = []

    @hypothesis.seed(seed)
    @generating(count)
    @hypothesis.given(strategy)
    def collect(example: _T) -> None:
        found.append(example)

    collect()
    return found
