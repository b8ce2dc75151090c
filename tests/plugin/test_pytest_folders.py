"""pytest and the command find the same scenarios, whatever their folders are called."""

import sys

import pytest

from harness.plugin.scope import Scope
from harness.scenario.catalogue import select_cases
from harness.scenario.project import find_project
from tests.files import write_files
from tests.support import execute

SCENARIO = "model: tiny-moe\n"
NAMES = ("dist", "build", "venv", "node_modules", "_darcs", "CVS", "a.egg", ".old", "__pycache__")
NEVER_READ = "raise SystemExit('it was imported')"


def collected(*arguments):
    done = execute(sys.executable, "-m", "pytest", "--collect-only", "-q", *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return sorted(line.partition("::")[2] for line in done.stdout.splitlines() if "::" in line)


@pytest.mark.slow
@pytest.mark.parametrize("has_table", [False, True])
def test_both_find_the_same(bench, has_table):
    files = {f"scenarios/{name}/in{n}.yaml": SCENARIO for n, name in enumerate(NAMES)}
    files |= {"scenarios/a/dist/b/build/deep.yaml": SCENARIO, "scenarios/dist/_base.yaml": SCENARIO}
    files |= {"scenarios/env/pyvenv.cfg": "", "scenarios/env/inside.yaml": SCENARIO}
    files |= {"scenarios/dist/test_a.py": NEVER_READ, "scenarios/dist/conftest.py": NEVER_READ}
    files |= {".ci/gpu/listed.yaml": SCENARIO, ".ci/other.yaml": SCENARIO}
    files |= {".ci/test_b.py": NEVER_READ, "build/scenarios/copy.yaml": SCENARIO}
    if has_table:
        files["pyproject.toml"] = '[tool.vllm-harness]\nscenarios = ["scenarios", ".ci/gpu"]\n'
    write_files(files)
    listed = sorted(case.id for case in select_cases(find_project(bench.folder), []))
    assert len(listed) == len(NAMES) + 2 + has_table
    assert collected() == listed


@pytest.mark.slow
def test_what_is_ignored_on_purpose_stays_out(bench):
    names = ("dist/a", "build/b", "build/c", "build/sub/d", "venv/e", "plain/f", "data/g")
    files = {f"scenarios/{name}.yaml": SCENARIO for name in names}
    files["conftest.py"] = "collect_ignore = ['scenarios/venv']"
    files["pytest.ini"] = "[pytest]\nnorecursedirs = dist build venv data zone"
    write_files(files | {"zone/test_a.py": NEVER_READ})
    ignored = [f"--ignore=scenarios/{name}" for name in ("dist", "build/sub", "plain")]
    assert collected(*ignored, "--ignore-glob=*/c.yaml") == ["b", "g"]


def test_only_a_pattern_for_the_scenario_folder_itself_keeps_it_out(tmp_path):
    table = '[tool.vllm-harness]\nscenarios = ["ci/dist"]\n'
    write_files({"pyproject.toml": table, "ci/dist/a.yaml": SCENARIO}, tmp_path)
    scope, folder = Scope(tmp_path, False), tmp_path / "ci"
    assert scope.scenarios_under(folder, ["ci", "dist"]) == [folder / "dist/a.yaml"]
    assert scope.scenarios_under(folder, ["ci", "ci/dist"]) == []


def test_another_tools_folder_stays_unentered(tmp_path):
    write_files({"scenarios/build/chat.yaml": "model: openai/gpt-4o\n"}, tmp_path)
    assert Scope(tmp_path, False).scenarios_under(tmp_path / "scenarios/build", []) == []
