"""The plugin in projects that have YAML of their own, and may never have heard of it."""

import json
import sys
from pathlib import Path

import pytest

from harness.core.errors import UsageError
from harness.plugin.scope import Scope
from harness.scenario.project import find_project
from tests.files import write_files
from tests.support import execute

FOREIGN = {
    "scenarios/chat.yaml": "model: openai/gpt-4o\ndescription: a chat\n",
    "scenarios/train.yaml": "model: {depth: 50}\nparallel: 4\nseed: 1\n",
    "scenarios/compile.yml": "model: resnet50\nmode: eager\n",
    "scenarios/base.yaml": "users: 10\n",
    "scenarios/load.yaml": "extends: base.yaml\n",
    "scenarios/default/molecule.yml": "driver: {name: docker}\nplatforms: [{name: a}]\n",
    "scenarios/binary.yaml": b"\xff\x00\x80",
    "site.yml": "- hosts: all\n  vars: {model: tiny-moe}\n",
    "test_api.tavern.yaml": "test_name: a\nstages:\n  - request: {json: {model: a/b}}\n",
    "pod.yaml": "apiVersion: v1\nkind: Pod\nspec: {args: [--enforce-eager]}\n",
    "serve.yaml": "model: a/b\ntensor-parallel-size: 2\nenforce-eager: true\n",
}
TABLE = {"pyproject.toml": "[tool.vllm-harness]\n"}


def claimed(folder, files, is_named=False, is_asked_for=False):
    write_files(files, folder)
    scope = Scope(folder, is_asked_for)
    yaml = [name for name in files if name.endswith("ml") and not name.endswith(".toml")]
    return [name for name in yaml if scope.claim(folder / name, is_named)]


@pytest.mark.parametrize("is_named", [False, True])
def test_no_other_tools_file_is_taken(tmp_path, is_named):
    near_misses = {
        "scenarios/bench.yaml": "model: a/b\nparallel: {tp: 2}\nhardware: h100\n",
        "scenarios/lint.yaml": "extends: default\n",
    }
    assert claimed(tmp_path, FOREIGN | near_misses, is_named) == []
    assert Scope(tmp_path, False).project_selected_by(tmp_path) is None


@pytest.mark.parametrize(
    "content",
    [
        "model: tiny-moe\nnonsense: 1\n",
        "model: a/b\nparalel: {dp: 2}\nmode: [eager]\n",
        "Model: a/b\r\nPARALLEL:\r\n  DP: 2\r\n",
        '"model": {name: a/b}\nload:\n  - prompt_tokens: 5\n',
        "extends: dp2_ep\n",
        "x-shared: &two 2\nmodel: a/b\nparallel: {dp: *two}\n",
        "\ufeffmodel: a/b\nmode: eager\n".encode(),
        "\ufeffmodel: a/b\nmode: eager\n".encode("utf-16-le"),
        "\ufeffMODEL: a/b\nstand_in: c/d\n".encode("utf-16-be"),
    ],
)
def test_a_scenario_needs_no_table_and_vouches_for_its_folder(tmp_path, content):
    files = {"scenarios/sure.yaml": content, "scenarios/bare.yaml": "model: a/b\n"}
    assert claimed(tmp_path, files | {"scenarios/other.yaml": "users: 1\n"}) == [*files]
    assert claimed(tmp_path / "x", {"a.yaml": content}, is_named=True) == ["a.yaml"]


def test_the_table_or_an_option_settles_the_doubt(tmp_path):
    files = {"scenarios/bare.yaml": "model: a/b\n", "scenarios/typo.yaml": "modle: a/b\n"}
    assert claimed(tmp_path, files) == []
    assert Scope(tmp_path, False).has_passed_over_some()
    assert claimed(tmp_path, files, is_asked_for=True) == ["scenarios/bare.yaml"]
    assert claimed(tmp_path, files | TABLE | {"compose.yaml": "model: a/b\n"}) == [*files]


def test_a_project_below_pytests_root_is_found_but_two_are_never_mixed(tmp_path):
    def member(name):
        return {f"{name}/{k}": v for k, v in (TABLE | {"scenarios/s.yaml": "model: a/b"}).items()}

    assert claimed(tmp_path, member("a") | {"pyproject.toml": ""}) == ["a/scenarios/s.yaml"]
    assert Scope(tmp_path, False).project_selected_by(tmp_path / "a").root == tmp_path / "a"
    with pytest.raises(UsageError, match="run their scenarios apart"):
        claimed(tmp_path, member("a") | member("b"))


@pytest.mark.parametrize(
    "content", ["[tool.x\n", 'tool = "harness"', 'needs = [\n "vllm-harness==1",\n[', b"\xff"]
)
def test_a_pyproject_that_is_broken_for_others_is_their_business(tmp_path, content):
    write_files({"pyproject.toml": content}, tmp_path)
    assert find_project(tmp_path) == (tmp_path, None)


@pytest.mark.parametrize(
    "content",
    [
        "[tool.vllm-harness]\n[tool.x\n",
        "[tool.vllm_harness]\n",
        "[[tool.vllm-harness]]\n",
        "[tool.vllm-harness]\n".encode("utf-16"),
        b"[tool.x]\n" + "[tool.vllm-harness]\n".encode("utf-16-le"),  # PowerShell's >>
    ],
)
def test_a_table_of_ours_that_cannot_be_read_is_never_ignored(tmp_path, content):
    write_files({"pyproject.toml": content}, tmp_path)
    with pytest.raises(UsageError, match=r"pyproject\.toml"):
        find_project(tmp_path)


# The project collects its YAML itself, as tavern does, and notes what each process has imported.
CONFTEST = """
import json, os, sys, pytest

class Own(pytest.File):
    def collect(self):
        return []

def pytest_collect_file(file_path, parent):
    return Own.from_parent(parent, path=file_path) if file_path.suffix == ".yaml" else None

def pytest_unconfigure():
    with open(f"{os.getpid()}.modules", "w") as file:
        json.dump(list(sys.modules), file)
"""
LIGHT = {"core", "core.errors", "plugin", "scenario"}
LIGHT |= {f"scenario.{name}" for name in ("options", "project", "recognition")}
LIGHT |= {f"plugin.{name}" for name in ("fixture", "guard", "hooks", "scope")}
HEAVY = {"aiohttp", "docker", "numpy", "psutil", "pydantic", "rich", "ruamel"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [[], pytest.param(["-n", "1", "serve.yaml", "scenarios", "test_a.py"], marks=pytest.mark.slow)],
)
def test_a_foreign_run_imports_nothing_heavy(bench, arguments):
    own = {"conftest.py": CONFTEST, "test_a.py": "def test_a(): pass", "pytest.ini": ""}
    write_files(FOREIGN | own | {"pyproject.toml": "[tool.other\n"})
    done = execute(sys.executable, "-m", "pytest", "-c", "pytest.ini", *arguments)
    assert (done.returncode, "= 1 passed in" in done.stdout) == (0, True), done.stdout
    modules = {name for file in Path().glob("*.modules") for name in json.loads(file.read_text())}
    ours = {name.removeprefix("harness.") for name in modules if name.startswith("harness.")}
    assert (ours, modules & HEAVY) == (LIGHT, set())
