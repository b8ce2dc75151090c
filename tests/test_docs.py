"""The manual's links, its coverage of the product, and its examples other than commands."""

import json
import re
import sys
import tomllib
import typing
from pathlib import Path

import pytest
from pydantic import BaseModel

from fixtures.manual import PAGES, blocks, row_labels, tokens
from harness.analysis.logs.rules import load_rules
from harness.analysis.reports.terminal import describe
from harness.cli.main import _parser
from harness.core.kinds import Kind
from harness.core.verdict import Failure, Verdict
from harness.scenario.cases import load_cases
from harness.scenario.load import KEYS_BY_PATTERN
from harness.scenario.options import OPTIONS
from harness.scenario.project import find_project
from harness.scenario.requests import read_replay
from harness.scenario.schema import Scenario
from harness.scenario.settings import Settings, load_settings
from harness.search.strategy import SearchOutcome
from tests.support import REPOSITORY, execute

pytest_plugins = ["fixtures.manual"]

LANGUAGES = {"yaml", "toml", "json", "jsonl", "python", "sh", "console"}
# Each has a test below, but for the first, which is the input of a command.
TEXTS = {"compose.yaml", "recording", "hang"}
TEXTS |= {"pod.yaml"}  # test_kubernetes.py gives it to a real API server
PAGES_BY_COMMAND = {
    "run": ["running", "comparing", "bundles"],
    "doctor": ["doctor"],
    "diagnose": ["diagnosis"],
    "import": ["importing"],
    "bisect": ["bisecting"],
    "shrink": ["shrinking"],
    "explore": ["exploring"],
    "bundle": ["bundles"],
    "nightly": ["nightly", "running"],
    "report": ["nightly"],
    "init": ["nightly"],
    "compare": ["nightly"],
}
SCENARIO_PAGES = [
    "accuracy",
    "roles",
    "nodes",
    "scenarios",
    "load",
    "timeouts",
    "known-failures",
    "deployments",
    "outputs",
    "shutdown",
]


def page(name):
    return (REPOSITORY / f"docs/{name}.md").read_text()


def missing(words, *pages):
    text = "".join(map(page, pages))
    return sorted(word for word in words if not re.search(f"`{re.escape(word)}[`: ]", text))


def text_block(name):
    (found,) = [block.text for block in blocks("text") if block.name == name]
    return found


def test_every_block_has_a_test():
    assert [b.place for b in blocks() if b.language not in {*LANGUAGES, "text"}] == []
    assert sorted(block.name for block in blocks("text")) == sorted(TEXTS)


def anchors(file):
    each = tokens(file)
    titles = [each[n + 1].content for n, token in enumerate(each) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    broken = []
    for file in [*PAGES, REPOSITORY / "results/README.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", file.read_text()):
            path, _, anchor = link.partition("#")
            linked = (file.parent / path).resolve() if path else file
            if not linked.exists() or (anchor and anchor not in anchors(linked)):
                broken.append(f"{file.name}: {link}")
    assert broken == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\((.*?)\)", PAGES[0].read_text())
    assert sorted(REPOSITORY / path for path in listed) == PAGES[1:]


def test_the_code_names_only_pages_that_exist():
    files = [*REPOSITORY.glob("harness/**/*.py"), *REPOSITORY.glob("benchmarks/*.py")]
    files += [file for file in REPOSITORY.glob("ci/*") if file.is_file()]
    named = {name for file in files for name in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert "docs/scenarios.md" in named
    assert [name for name in named if not (REPOSITORY / name).exists()] == []


def keys_of(annotation):
    """Of all sections, however deep."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield field.alias or name
            yield from keys_of(field.annotation)
    for argument in typing.get_args(annotation):
        yield from keys_of(argument)


def test_every_key_pattern_and_kind_is_on_its_page():
    keys = {*keys_of(Scenario), *KEYS_BY_PATTERN, "extends", "matrix", "variants"}
    assert {"strict", "freeze", "ttft"} <= keys
    assert missing(keys, *SCENARIO_PAGES) == []
    assert missing(Kind, "failures") == []
    fields = [*Verdict.__dataclass_fields__, *Failure.__dataclass_fields__]
    assert missing(fields, "recordings") == []


def test_every_command_option_and_setting_is_on_its_page():
    shared = {f"--{option.name}" for option in OPTIONS} | {"--json", "--version", "-v"}
    assert missing(shared, "options", "running") == []
    (commands,) = [action.choices for action in _parser()._actions if action.choices]
    assert missing(commands, "running") == []
    for name, parser in commands.items():
        own = {*re.findall(r"(?<![\w-])--?[a-z][\w-]*", parser.format_usage())} - shared - {"-h"}
        assert missing(own, *PAGES_BY_COMMAND.get(name, ["running"])) == []
    shown = "".join(block.text for block in blocks("toml"))
    settings = {key for key in keys_of(Settings) if f"--{key}" not in shared}
    assert [key for key in missing(settings, "options", "targets", "ssh") if key not in shown] == []


def test_every_outcome_and_field_of_bisect_is_on_its_page(scripted):
    found = scripted(lambda name: name == "b", "--versions", "a,b")
    fields = vars(found).keys() - {"code", "progress", "tried"}
    assert missing([*SearchOutcome, *fields], "bisecting") == []


def test_scenarios_load_and_have_the_cases_that_the_text_names(tmp_path):
    (tmp_path / "repro.py").touch()
    ids = set()
    (tmp_path / "compose.yaml").write_text(text_block("compose.yaml"))
    for block in blocks("yaml"):
        (file := tmp_path / "moe.yaml").write_text(block.text)
        ids |= {case.id for case in load_cases(file) if "matrix:" in block.text}
    assert ids == set(re.findall(r"`(moe\[.*?\])`", page("scenarios")))


def test_settings_and_rules_load(tmp_path):
    (tmp_path / "scenarios").mkdir()
    (tmp_path / "harness").symlink_to(REPOSITORY / "harness")
    for block in blocks("toml"):
        (file := tmp_path / "pyproject.toml").write_text(block.text)
        if rules := tomllib.loads(block.text).get("rule"):
            assert sum(rule.is_own for rule in load_rules(file).rules) == len(rules), block
        else:
            assert (found := find_project(tmp_path)).table, block
            assert load_settings(found, {}).results.is_relative_to(tmp_path)


@pytest.mark.parametrize("block", blocks("jsonl"), ids=str)
def test_requests_can_be_replayed(block, tmp_path):
    (file := tmp_path / "requests.jsonl").write_text(block.text)
    assert len(read_replay(file)) == len(block.text.splitlines())


def fits(example, real):
    """Whether it has only fields that the real one has, in the same places."""
    if isinstance(example, dict):
        has = isinstance(real, dict) and example.keys() <= real.keys()
        return has and all(fits(value, real[key]) for key, value in example.items())
    if isinstance(example, list) and isinstance(real, list):
        return all(any(fits(item, other) for other in real) for item in example)
    return None in (example, real) or type(example) is type(real)


@pytest.mark.slow
@pytest.mark.usefixtures("_short_waits")
def test_the_files_and_fields_of_a_recording_are_real(bench):
    folder = bench.run("exception:1:load", name="dp2_ep", mode=["eager"]).folder
    real = {file.name for file in (*folder.parent.iterdir(), *folder.iterdir())}
    assert set(re.findall(r"(?m)^ +([\w.-]+)", text_block("recording"))) == real

    files = [folder.parent / "index.json", folder / "manifest.json", folder / "verdict.json"]
    contents = [json.loads(file.read_text()) for file in files]
    assert missing({key for content in contents for key in content}, "recordings") == []
    for block in blocks("json"):
        assert any(fits(json.loads(block.text), content) for content in contents), block


@pytest.mark.slow
def test_a_hang_is_reported_in_the_rows_shown(bench):
    attempt = bench.run("hang:1:load", parallel={"tp": 2}, timeouts={"stall": 1, "shutdown": 1})
    example = text_block("hang")
    assert describe(attempt).startswith(example.partition(" serving")[0])
    assert {"odd one"} <= row_labels(example) <= row_labels(describe(attempt))


def run_python(project, source):
    source = re.sub(r'(?<=")[^"\s]+(?=")', lambda word: project.target(word[0]), source)
    Path("test_example.py").write_text(source)
    is_test = re.search(r"(?m)^(async )?def test_", source)
    pytest_words = ["-m", "pytest", "-p", "no:cacheprovider"] if is_test else []
    return execute(sys.executable, *pytest_words, "test_example.py")


@pytest.mark.slow
def test_python_examples_run(project):
    assert run_python(project, 'assert "0.26.0" == "latest"\nraise SystemExit(7)').returncode == 7
    for block in blocks("python"):
        done = run_python(project, block.text)
        assert done.returncode == 0, f"{block}\n{done.stdout}{done.stderr}"
