"""`vllm-harness init`, in empty folders and in projects with settings of their own."""

import shutil
import tomllib
from pathlib import Path

import pytest

from harness.cli.main import main
from harness.scenario.cases import load_cases
from tests.files import write_files
from tests.support import REPOSITORY

TABLE = '[tool.vllm-harness]\nscenarios = ["scenarios"]\n'


def contents():
    return {str(file): file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def table():
    return tomllib.loads(Path("pyproject.toml").read_text())["tool"]["vllm-harness"]


def test_an_empty_folder_and_a_second_time(ask, capsys):
    done = ask("init")
    assert (done.code, done.folder, done.appended, done.to_do) == (0, "scenarios", [], [])
    first = contents()
    assert sorted(done.created) == sorted(first)
    assert first["pyproject.toml"] == TABLE.encode()
    assert first[".gitignore"].endswith(b"\n/nightly-report/\n/results/\n")
    schema = first["scenarios/my_model.yaml"].splitlines()[0].partition(b"$schema=")[2].decode()
    assert first[f"scenarios/{schema}"] == (REPOSITORY / "scenarios" / schema).read_bytes()
    assert main(["init"]) == 0
    assert "vllm-harness run scenarios/my_model.yaml" in capsys.readouterr().out
    assert contents() == first
    shutil.rmtree("scenarios")
    assert (ask("init").code, contents()) == (0, first)


def test_the_starter_is_valid_with_its_commented_keys_too(ask):
    ask("init")
    file = Path("scenarios/my_model.yaml")
    settings, _, commented = file.read_text().rpartition("\n\n")
    file.write_text(settings + f"\n{commented}".replace("\n# ", "\n"))
    (case,) = load_cases(file)
    assert (case.scenario.stand_in.is_tiny, case.scenario.tags) == (True, ["smoke"])


def test_a_users_files_are_only_appended_to(ask):
    own = {
        "pyproject.toml": '[project]\r\nname = "mine" # no line end',
        ".gitignore": "*.pyc",
        "scenarios/my_model.yaml": "model: a/b\n",
        "scenarios/scenario.schema.json": "{}",
        "results/paper.csv": "1",
    }
    write_files(own)
    done = ask("init")
    assert (done.created, done.appended) == ([], ["pyproject.toml", ".gitignore"])
    assert "not this version's" in done.to_do[0]
    now = contents()
    assert [name for name in own if not now[name].startswith(own[name].encode())] == []
    assert now["pyproject.toml"].count(b"\n") == now["pyproject.toml"].count(b"\r\n")
    assert table() == {"scenarios": ["scenarios"], "results": "vllm-results"}
    assert now[".gitignore"].splitlines()[::4] == [b"*.pyc", b"/vllm-results/"]


def test_another_tools_folder_is_left_to_it(ask):
    write_files({"scenarios/chat.yaml": "model: gpt-4o\nturns: []\n"})
    before = contents()
    refused = ask("init")
    assert (refused.code, contents()) == (2, before)
    assert "scenarios/chat.yaml is no scenario" in refused.progress
    assert ask("init", "tests/vllm").code == 0
    assert table() == {"scenarios": ["tests/vllm"]}
    assert ask("init").folder == "tests/vllm"


def test_a_second_folder_never_pushes_out_the_first(ask):
    write_files({"scenarios/a.yaml": "model: tiny-moe\n"})
    ask("init", "more")
    assert table() == {"scenarios": ["scenarios", "more"]}
    (to_do,) = ask("init", "third").to_do
    assert to_do.endswith('scenarios = ["scenarios", "more", "third"]')


def test_a_folder_elsewhere_becomes_a_project(ask, monkeypatch):
    Path("here").mkdir()
    monkeypatch.chdir("here")
    done = ask("init", "../new")
    assert (done.folder, done.next[0], contents()) == ("../new/scenarios", "cd ../new", {})
    assert Path("../new/pyproject.toml").read_text() == TABLE


def test_a_pyproject_that_cannot_take_the_table_stays_as_it_is(ask):
    write_files({"pyproject.toml": "tool = {ruff = {}}\n"})
    assert ask("init").to_do[0].endswith(TABLE.strip())
    assert Path("pyproject.toml").read_text() == "tool = {ruff = {}}\n"


PYTEST_SETTINGS = [
    ("pytest.ini", "[pytest]\ntestpaths = tests", "testpaths = tests scenarios"),
    ("setup.cfg", "[tool:pytest]\ntestpaths =\n  tests", "testpaths = tests scenarios"),
    ("tox.ini", "[pytest]\nnorecursedirs = scen*", "testpaths = . scenarios"),
    ("pyproject.toml", '[tool.pytest.ini_options]\ntestpaths = "tests"', '["tests", "scenarios"]'),
    ("pyproject.toml", '[tool.pytest]\ntestpaths = ["tests"]', '["tests", "scenarios"]'),
    ("pytest.toml", '[pytest]\naddopts = ["--ignore=scenarios"]', "`--ignore scenarios` out"),
    ("pytest.ini", "[pytest]\naddopts = -p no:vllm-harness", "`-p no:vllm-harness` out"),
    ("pytest.ini", "[pytest]\ntestpaths = tests s*\naddopts = --ignore tests", None),
    ("pytest.ini", "[pytest]\ntestpaths = missing", None),
]


@pytest.mark.parametrize(("name", "settings", "advice"), PYTEST_SETTINGS)
def test_it_says_what_keeps_pytest_from_the_folder(ask, name, settings, advice):
    write_files({name: settings, "tests/test_own.py": ""})
    said = [name in line and advice in line for line in ask("init").to_do]
    assert said == ([True] if advice else [])
