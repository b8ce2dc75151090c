"""The JSON Schema of scenario files, for editors.

`python -m harness.scenario.json_schema > scenarios/scenario.schema.json` renews the published one.
"""

import json
from collections.abc import Callable
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from harness.scenario.descriptions import DESCRIPTIONS
from harness.scenario.model import TINY_MODELS
from harness.scenario.schema import Scenario

_Schema = dict[str, Any]
_TEXT = {"type": "string"}
_NULL = {"type": "null"}


def _either(*forms: _Schema) -> _Schema:
    return {"anyOf": [one for form in forms for one in form.get("anyOf", [form])]}


def _list_of(item: _Schema) -> _Schema:
    return {"type": "array", "items": item, "minItems": 1}


def _closed(properties: _Schema) -> _Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _one_or_list(form: _Schema) -> _Schema:
    return _either(form["items"], form)


def _model(form: _Schema) -> _Schema:
    return _either(_TEXT | {"examples": [*TINY_MODELS]}, form)


def _tools(form: _Schema) -> _Schema:
    as_in_a_request = _closed({"type": {"const": "function"}, "function": form["items"]})
    return _list_of(_either(form["items"], as_in_a_request))


# What a file may have, given what the key is once it is read.
_SHORT_FORMS: dict[tuple[str, str], Callable[[_Schema], _Schema]] = {
    ("Scenario", "model"): _model,
    ("Scenario", "stand_in"): _model,
    ("Scenario", "mode"): lambda form: _one_or_list(_list_of(form)),
    ("Scenario", "script"): lambda form: _either(_TEXT, form),
    ("Scenario", "load"): _one_or_list,
    ("Scenario", "outputs"): lambda form: _either({"type": "boolean"}, form),
    ("Scenario", "known_failure"): _one_or_list,
    ("RequestKind", "prompt"): _one_or_list,
    ("RequestKind", "tools"): _tools,
}


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: Any) -> _Schema:
        return self.generate_inner(schema["schema"])


def json_schema() -> _Schema:
    root = Scenario.model_json_schema(
        ref_template="#/definitions/{model}", schema_generator=_Generator
    )
    generated = {"Scenario": root} | root.pop("$defs")
    # No key is required, since the file that this one extends may have it.
    definitions = {
        name: _closed(_keys(name, one["properties"])) if "properties" in one else one
        for name, one in generated.items()
    }
    scenario = definitions.pop("Scenario")["properties"]
    axes = _axes(root["properties"], definitions)
    variant = _closed({key: {"$ref": f"#/properties/{key}"} for key in [*scenario, "matrix"]})
    expanding = {
        "extends": _TEXT,
        "matrix": axes,
        "variants": {"type": "object", "additionalProperties": _either(variant, _NULL)},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",  # the one that every editor reads
        "title": "A vllm-harness scenario",
        **_closed(scenario | _keys("Scenario", expanding)),
        "patternProperties": {"^x-": {"description": "A place for YAML anchors."}},
        "definitions": definitions,
    }


def _keys(section: str, properties: _Schema) -> _Schema:
    keys = {}
    for key, generated in properties.items():
        form = {word: value for word, value in generated.items() if word != "default"}
        form = _SHORT_FORMS.get((section, key), dict)(form)
        # null drops what an extended file has.
        keys[key] = {"description": DESCRIPTIONS[section][key]} | _either(form, _NULL)
    return keys


def _axes(scenario: _Schema, definitions: _Schema) -> _Schema:
    axes = {}
    for key, form in scenario.items():
        axes[key] = _axis(f"#/properties/{key}", DESCRIPTIONS["Scenario"][key])
        section = form.get("items", form).get("$ref", "").rpartition("/")[2]
        for inner, one in definitions.get(section, {}).get("properties", {}).items():
            place = f"#/definitions/{section}/properties/{inner}"
            axes[f"{key}.{inner}"] = _axis(place, one["description"])
    description = "Combinations that are no case, such as [{mode: graph, parallel.tp: 4}]."
    axes["exclude"] = {"description": description, "type": "array", "items": {"type": "object"}}
    return _closed(axes) | {"patternProperties": {r"^(args|env)\.": _list_of({})}}


def _axis(place: str, description: str) -> _Schema:
    return {"description": description} | _list_of({"$ref": place})


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=1))
