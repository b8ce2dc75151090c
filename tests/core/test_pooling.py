"""Reading a pooling model's answer, and measuring how far two are apart."""

import math

import pytest

from harness.core.pooling import distance, read_answer, scale_of


def answer(*vectors, indices=None):
    indices = indices or range(len(vectors))
    return {"data": [{"index": n, "embedding": v} for n, v in zip(indices, vectors, strict=True)]}


def test_vectors_come_in_the_order_of_their_inputs():
    read = read_answer(answer([2, 0], [1, 0], indices=[1, 0]), "embeddings", 2)
    assert read == ({"inputs": 2, "dimensions": 2}, [[1, 0], [2, 0]])


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (answer([1]), "is 1, not 2"),
        (answer([1], [1], indices=[0, 0]), "indices"),
        (answer([1], []), "no list of numbers"),
        (answer([1], "AAAA"), "no list of numbers"),
        (answer([1], [1, 2]), "different numbers of dimensions"),
    ],
)
def test_a_malformed_answer_is_refused(given, words):
    with pytest.raises(ValueError, match=words):
        read_answer(given, "embeddings", 2)


@pytest.mark.parametrize(
    ("vector", "flaw"), [([None, 1], "not-finite"), ([math.inf, 1], "not-finite"), ([0, 0], "zero")]
)
def test_one_impossible_vector_is_a_flaw(vector, flaw):
    assert read_answer(answer([1, 1], vector), "embeddings", 2)[0]["flaw"] == flaw


def test_a_score_may_be_zero():
    assert "flaw" not in read_answer({"data": [{"index": 0, "score": 0.0}]}, "score", 1)[0]


def test_distance_is_by_cosine_and_sees_a_lost_normalisation():
    assert distance([1, 0], [math.cos(0.3), math.sin(0.3)], "embeddings") == pytest.approx(
        1 - math.cos(0.3)
    )
    assert distance([1, 0], [2, 0], "embeddings") == pytest.approx(0.2)


def test_logits_are_measured_against_the_largest_and_probabilities_as_they_are():
    assert distance([2], [1], "score", scale_of([[-10], [2]])) == 0.1
    assert distance([0.002], [0.001], "score", scale_of([[0.002], [0.001]])) == 0.001
