"""Hypothesis adds the literals of imported modules to its draws. No seed may depend on them."""

import importlib
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

EXPLORE_TWICE = """
from harness.search.explore.draws import sequences
from harness.scenario.schema import Scenario

scenario = Scenario(model="a/b", args={"cudagraph-capture-sizes": [*range(8, 513, 8)]})
before = sequences(scenario, True, 60, "0")
import late_literals
print(before == sequences(scenario, True, 60, "0"))
"""


@pytest.fixture
def _late_literals(bench, monkeypatch):
    literals = [*range(100, 200), *(f"word{n}" for n in range(100))]
    (bench.folder / "late_literals.py").write_text(f"LITERALS = {literals}")
    monkeypatch.syspath_prepend(bench.folder)


@pytest.mark.usefixtures("_late_literals")
def test_a_property_gets_the_same_examples_whatever_ran_before_it():
    drawn = []

    @settings(derandomize=True, deadline=None)
    @given(st.lists(st.text(), min_size=3))
    def collect(texts):
        drawn.append(texts)

    collect()
    before, drawn = drawn, []
    importlib.import_module("late_literals")
    collect()
    assert drawn == before


@pytest.mark.slow
@pytest.mark.usefixtures("_late_literals")
def test_explore_draws_the_same_among_many_batch_sizes_whatever_is_imported():
    # In a process of its own, where hypothesis is as users have it.
    run = subprocess.run([sys.executable, "-c", EXPLORE_TWICE], capture_output=True, text=True)
    assert run.stdout == "True\n", run.stderr
