import json

import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML

from harness.scenario.json_schema import json_schema
from tests.support import REPOSITORY

CATALOGUE = REPOSITORY / "scenarios"
PUBLISHED = json.loads((CATALOGUE / "scenario.schema.json").read_text())


def complaints(text):
    keys = YAML(typ="safe", pure=True).load(text)
    return [error.message for error in Draft7Validator(PUBLISHED).iter_errors(keys)]


def test_the_published_schema_is_current():
    assert json_schema() == PUBLISHED, "harness/scenario/json_schema.py says how to renew it"
    Draft7Validator.check_schema(PUBLISHED)


def test_every_file_of_the_catalogue_fits():
    found = {file.name: complaints(file.read_text()) for file in CATALOGUE.rglob("*.yaml")}
    assert "dp2_ep.yaml" in found
    assert {name: messages for name, messages in found.items() if messages} == {}


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("parallel: {dp: 2}", "paralel: {dp: 2}"),
        ("parallel: {ep: 2}", "parallel: {dq: 2}"),
        ("parallel: {tp: 2}", "parallel: {tp: two}"),
        ("parallel: {tp: 1}", "parallel: {tp: 0}"),
        ("mode: [eager, full]", "mode: [eager, grahp]"),
        ("model: {name: a/b, revision: 1.10}", "model: {nmae: a/b}"),
        ("timeouts: {stall: 1.5m, startup: 90}", "timeouts: {stall: soon}"),
        ("load: [{prompt_tokens: [1, 2]}]", "load: [{prompt_tokens: [1, 2, 3]}]"),
        ("load: {command: [sleep, 1]}", "load: {command: sleep 1}"),
        ("load: {pattern: concurrency, requests: 100000}", "load: {requests: 100001}"),
        ("load: {mix: [{tools: [{function: {name: a}}]}]}", "load: {mix: [{tools: [{nam: a}]}]}"),
        ("args: {enforce-eager: true}", "args: [--enforce-eager]"),
        ("env: {A: 1, B: true}", "env: {A: [1]}"),
        ("matrix: {load.requests: [1], args.a: [b]}", "matrix: {load.request: [1]}"),
        ("matrix: {parallel.tp: [1, 2]}", "matrix: {parallel.tp: 2}"),
        ("variants: {a: {seed: 1}}", "variants: {a: {sed: 1}}"),
        ("known_failure: {kind: hang}", "known_failure: {kind: hnag}"),
        ("extends: tp2\nvariants: null", "extends: [tp2]"),
    ],
)
def test_an_editor_can_tell_a_mistake(right, wrong):
    assert complaints(right) == []
    assert complaints(wrong) != []
