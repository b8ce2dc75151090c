"""The pipelines of `init --ci`, and this repository's own, which come from the same templates."""

import json
import os
import shlex
import subprocess
from importlib import metadata
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from harness.cli.main import _parser
from harness.cli.pipeline import render
from tests.files import write_files
from tests.support import REPOSITORY

FILES = {"github": ".github/workflows/vllm-nightly.yml", "buildkite": ".buildkite/vllm-nightly.yml"}
URL = "git+https://git.example/team/harness"


def line_with(word, ci="github"):
    lines = Path(FILES[ci]).read_text().splitlines()
    return shlex.split(next(line for line in lines if word in line))


@pytest.fixture
def installed_from(monkeypatch):
    def pretend(origin):
        read = metadata.PathDistribution.read_text
        record = origin and json.dumps(origin)
        monkeypatch.setattr(
            metadata.PathDistribution,
            "read_text",
            lambda self, name: record if name == "direct_url.json" else read(self, name),
        )

    return pretend


@pytest.mark.parametrize("ci", FILES)
def test_this_repositorys_pipelines_are_the_templates(ci):
    file = REPOSITORY / f"ci/{ci}-nightly.yml"
    if os.environ.get("WRITE_GOLDEN"):
        file.write_text(render(ci))
    assert file.read_text() == render(ci)


@pytest.mark.parametrize("ci", FILES)
def test_a_pipeline_fits_its_project_and_overwrites_nothing(ask, monkeypatch, ci):
    top = Path.cwd()
    write_files(
        {
            ".git/HEAD": "",
            "serving/pyproject.toml": '[tool.vllm-harness]\ndevice = "cpu"\n',
            "serving/scenarios/a.yaml": 'model: a/b\nenv: {KEY: "${GATEWAY_KEY}"}\n',
        }
    )
    monkeypatch.chdir("serving")
    assert f"../{FILES[ci]}" in ask("init", "--ci", ci, "--install-from", URL).created
    assert ask("init", "--ci", ci, "--install-from", URL).to_do == []
    text = (top / FILES[ci]).read_text()
    assert "left as it is" in ask("init", "--ci", ci, "--install-from", f"{URL}@v2").to_do[0]
    monkeypatch.chdir(top)
    assert Path(FILES[ci]).read_text() == text
    assert YAML(typ="safe").load(text)
    for word in ("GATEWAY_KEY", "HF_TOKEN", "VLLM_HARNESS_WEBHOOK_URL", "serving/nightly-report"):
        assert word in text
    words = line_with("exec ", ci)
    night = _parser().parse_args(words[words.index("nightly") :])
    assert (night.device, night.vllm) == (None, ["nightly"])
    assert line_with("bin/pip", ci)[-1] == f"vllm-harness[notify] @ {URL}"


@pytest.mark.parametrize(
    ("origin", "requirement"),
    [
        ({"url": URL[4:], "vcs_info": {"vcs": "git", "commit_id": "c0"}}, f" @ {URL}@c0"),
        ({"url": "https://a.example/h.whl", "archive_info": {}}, " @ https://a.example/h.whl"),
        ({"url": "file://HERE/my%20wheels/h.whl", "archive_info": {}}, "./my wheels/h.whl[notify]"),
    ],
)
def test_it_installs_from_where_this_installation_came(ask, installed_from, origin, requirement):
    write_files({"my wheels/h.whl": ""})
    installed_from(origin | {"url": origin["url"].replace("HERE", str(Path.cwd()))})
    assert ask("init", "--ci", "github").code == 0
    assert line_with("bin/pip")[-1].removeprefix("vllm-harness[notify]") == requirement


@pytest.mark.slow
def test_a_clone_is_named_by_its_origin_once_that_has_its_commit(
    ask, installed_from, tmp_path_factory
):
    def git(*words):
        command = ["git", "-C", clone, "-c", "user.name=a", "-c", "user.email=a@b", *words]
        return subprocess.check_output(command, text=True).strip()

    ((clone := tmp_path_factory.mktemp("clone")) / "pyproject.toml").touch()
    installed_from({"url": clone.as_uri(), "dir_info": {}})
    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "first")
    git("remote", "add", "origin", "https://me:t0ken@git.example/team/harness")
    assert f"Put {clone} on the runner" in ask("init", "--ci", "github").to_do[0]
    assert line_with("bin/pip")[-1] == f"{clone}[notify]"
    git("update-ref", "refs/remotes/origin/main", "HEAD")
    ask("init", "--ci", "buildkite")
    assert line_with("bin/pip", "buildkite")[-1].endswith(f" @ {URL}@{git('rev-parse', 'HEAD')}")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "does not say where it came from"),
        ("vllm-harness", "no wheel or clone"),
        ("git+https://me:passw0rd@git.example/h", "holds a password"),
        ("https://a.example/${{github.token}}", "with $"),
    ],
)
def test_a_source_that_cannot_work_is_refused_before_any_file(ask, installed_from, source, cause):
    installed_from(None)
    done = ask("init", "--ci", "github", *(["--install-from", source] if source else []))
    assert (done.code, cause in done.progress, "passw0rd" in done.progress) == (2, True, False)
    assert list(Path().iterdir()) == []
