import re
from argparse import ArgumentParser

import pytest

from harness.cli import bisect_arguments, reproduce_arguments
from harness.logs.rule_files import load_rules
from harness.options import OPTIONS
from harness.scenario.cases import load_cases
from harness.scenario.container import Container
from harness.scenario.ending import Shutdown
from harness.scenario.expectations import Requires
from harness.scenario.load import Load
from harness.scenario.mix import RequestKind, Tool
from harness.scenario.model import Model
from harness.scenario.outputs import Outputs
from harness.scenario.schema import Scenario
from harness.search.strategy import Outcome
from tests.support import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_load_and_links_lead_somewhere(page, tmp_path):
    text = page.read_text()
    ids = set()
    for example in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        (tmp_path / "moe.yaml").write_text(example)
        ids |= {case.id for case in load_cases(tmp_path / "moe.yaml")}
    assert set(re.findall(r"`(moe\[.*?\])`", text)) <= ids
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_example_rules_load(tmp_path):
    (example,) = re.findall(
        r"```toml\n(.*?)```", (REPOSITORY / "docs/diagnosis.md").read_text(), re.S
    )
    (tmp_path / "rules.toml").write_text(example)
    assert sum(rule.is_own for rule in load_rules(tmp_path / "rules.toml").rules) == 2


@pytest.mark.parametrize(
    ("section", "page"),
    [
        (Load, "scenarios"),
        (Shutdown, "scenarios"),
        (Outputs, "checks"),
        (Requires, "scenarios"),
        (Model, "scenarios"),
        (Container, "scenarios"),
        (RequestKind, "scenarios"),
        (Tool, "scenarios"),
    ],
)
def test_every_key_of_a_section_is_on_its_page(section, page):
    text = (REPOSITORY / f"docs/{page}.md").read_text()
    assert [key for key in section.model_fields if not re.search(f"`{key}[`:]", text)] == []


def test_every_option_outcome_and_field_of_bisect_is_on_its_page(scripted):
    bisect_arguments.add_to(parser := ArgumentParser(add_help=False))
    found = scripted(lambda name: name == "b", "--versions", "a,b")
    fields = vars(found).keys() - {"code", "progress", "tried"}
    words = [*re.findall(r"\[(-[\w-]+)", parser.format_usage()), *Outcome, *fields]
    text = (REPOSITORY / "docs/bisecting.md").read_text()
    assert [word for word in words if not re.search(f"`{word}[` ]", text)] == []


@pytest.mark.parametrize(
    ("command", "page"),
    [
        ("import", "bisecting"),
        ("shrink", "bisecting"),
        ("explore", "bisecting"),
        ("bundle", "bisecting"),
    ],
)
def test_every_option_of_a_command_is_on_its_page(command, page):
    getattr(reproduce_arguments, f"add_{command}")(parser := ArgumentParser(add_help=False))
    options = {*re.findall(r"\[(-[\w-]+)", parser.format_usage())} - {"--trust"}
    text = (REPOSITORY / f"docs/{page}.md").read_text()
    assert [option for option in options if not re.search(f"`{option}[` ]", text)] == []


def test_the_example_of_import_is_what_it_writes(ask, bench):
    text = (REPOSITORY / "docs/bisecting.md").read_text()
    text = text.partition("# Importing")[2]
    _, command, scenario, *_ = re.findall(r"```\w+\n(.*?)```", text, re.DOTALL)
    (bench.folder / "command").write_text(command)
    assert ask("import", "command").scenario == scenario


def test_every_key_and_option_is_in_the_manual():
    scenarios = (REPOSITORY / "docs/scenarios.md").read_text()
    running = (REPOSITORY / "docs/running.md").read_text()
    assert [key for key in Scenario.model_fields if f"`{key}`" not in scenarios] == []
    assert [option.name for option in OPTIONS if f"`--{option.name}" not in running] == []
