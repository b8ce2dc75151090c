"""What a pooling model answers with: a vector or a score for each input."""

import math
from collections.abc import Sequence
from typing import Any

from harness.core.recording.format import PooledFields

EMBEDDINGS, SCORE = "embeddings", "score"
PATHS = {EMBEDDINGS: "/v1/embeddings", SCORE: "/score"}  # the same in every release
NOUNS = {EMBEDDINGS: "embedding", SCORE: "score"}

Vector = list[float]  # a score is one number


def read_answer(answer: Any, api: str, inputs: int) -> tuple[PooledFields, list[Vector]]:
    """Returns what is recorded of an answer, and its vectors. Raises if it is malformed."""
    items = sorted(answer["data"], key=lambda item: item["index"])
    if len(items) != inputs:
        raise ValueError(f"the number of {NOUNS[api]}s is {len(items)}, not {inputs}")
    if [item["index"] for item in items] != [*range(inputs)]:
        raise ValueError("its indices are not those of the inputs")
    given = [item["embedding"] if api == EMBEDDINGS else [item["score"]] for item in items]
    if not all(type(vector) is list and vector for vector in given):
        raise ValueError("an embedding is no list of numbers")
    if len(set(map(len, given))) > 1:
        raise ValueError("its embeddings have different numbers of dimensions")
    # vLLM writes NaN and infinity as null.
    vectors = [[math.nan if x is None else x for x in vector] for vector in given]
    lengths = [math.hypot(*vector) for vector in vectors]
    fields: PooledFields = {"inputs": inputs, "dimensions": len(given[0])}
    if not all(map(math.isfinite, lengths)):
        fields["flaw"] = "not-finite"
    elif api == EMBEDDINGS and not all(lengths):
        fields["flaw"] = "zero"
    return fields, vectors


def distance(one: Vector, other: Vector, api: str, scale: float = 1.0) -> float:
    """Returns how far apart two answers are.

    For vectors of one length it is their cosine distance, and it grows if their lengths differ.
    """
    if api == SCORE:
        return abs(one[0] - other[0]) / scale
    squares = math.hypot(*one) ** 2 + math.hypot(*other) ** 2
    return math.dist(one, other) ** 2 / squares if squares else 0.0


def scale_of(vectors: Sequence[Vector]) -> float:
    """Returns the unit of a difference in scores, which are probabilities or else logits."""
    return max(1.0, *(abs(vector[0]) for vector in vectors))
