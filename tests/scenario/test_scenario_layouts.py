"""pytest finds a scenario however its YAML is laid out, and leaves other tools' files alone."""

import json
import textwrap

import pytest

from harness.scenario.project import looks_like_scenario
from harness.scenario.recognition import is_surely_scenario

LAYOUTS = {
    "json": json.dumps,
    "indented json": lambda keys: json.dumps(keys, indent=2),
    "flow": lambda keys: "# Generated\n--- " + json.dumps(keys).replace('"', ""),
    "indented": lambda keys: textwrap.indent(
        "".join(f"{key}: {json.dumps(value)}\n" for key, value in keys.items()), "    "
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_scenario_is_told_from_another_tools_file(tmp_path, layout):
    ours, theirs = tmp_path / "ours.yaml", tmp_path / "theirs.yaml"
    ours.write_text(layout({"parallel": {"tp": 2, "dp": 1}, "model": "team/moe"}))
    theirs.write_text(layout({"steps": [{"name": "fit", "model": "team/moe"}], "epochs": 3}))
    assert (looks_like_scenario(ours), is_surely_scenario(ours)) == (True, True)
    assert (looks_like_scenario(theirs), is_surely_scenario(theirs)) == (False, False)
