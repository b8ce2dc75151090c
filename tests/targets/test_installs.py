"""Dependencies of a day, added packages, the cache's limit and fetching ahead, with real uv."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from fixtures.bundles import make_environment, publish_wheel
from fixtures.index import IndexHandler
from harness.core import cache
from harness.core.errors import UnavailableError
from harness.search.bisect.builds import Prefetcher
from harness.targets.eviction import keep_under
from harness.targets.resolve import Resolver
from tests.support import ABOUT_FETCHING, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def pypi(site):
    for version, day in (("1.0", "2026-01-01"), ("2.0", "2026-02-10"), ("3.0", "2026-06-01")):
        publish_wheel(site / "pypi", "helper", version, day=day)
    needs = {"0.20.0": "helper", "0.21.0": "helper>=2", "0.22.0": "helper>=3"}
    for version, requirement in needs.items():
        publish_wheel(site / "pypi", "vllm", version, (requirement,), day="2026-02-01")
    return site / "pypi"


def resolve(bench, vllm, **options):
    return Resolver(bench.settings(vllm=vllm, **options), "cuda").resolve()[0]


def installed():
    return sorted(entry.name.split("-")[1] for entry in cache.entries("environments"))


@pytest.mark.parametrize(
    ("version", "options", "helper", "day"),
    [
        ("0.20.0", {}, "1.0", "2026-02-01"),
        ("0.21.0", {}, "2.0", "2026-03-03"),
        ("0.22.0", {}, "3.0", None),
        ("0.20.0", {"dependencies_as_of": "2026-02-10"}, "2.0", "2026-02-10"),
    ],
)
def test_a_release_gets_the_dependencies_of_its_day(bench, pypi, version, options, helper, day):
    target = resolve(bench, version, **options)
    assert target.packages["helper"] == helper
    assert target.dependencies_as_of == day if day else target.dependencies_as_of > "2026-03-03"


def test_with_overrules_vllms_own_pin_and_leaves_the_original(bench, pypi):
    changed = resolve(bench, "0.21.0", additions=["helper==1.0"])
    original = resolve(bench, "0.21.0")
    for target, version in ((changed, "1.0"), (original, "2.0")):
        files = Path(target.python).parents[1].glob("lib/*/*/helper/*")
        assert [file.name for file in files] == [f"v{version}.txt"]
        assert target.packages["helper"] == version
    with pytest.raises(UnavailableError, match="helper==9"):
        resolve(bench, "0.21.0", additions=["helper==9"])


def test_with_copies_a_users_environment_and_vllm_runs_from_the_copy(bench, pypi):
    mine = make_environment(bench.folder / "mine", "0.32.0")
    before = {file: file.read_bytes() for file in mine.rglob("*") if file.is_file()}
    options = {"vllm": f"python:{mine}", "additions": ["helper==2.0"]}
    attempt = bench.run("exception:1:startup@0.32.0", options)
    assert attempt.manifest["target"]["additions"] == ["helper==2.0"]
    assert attempt.verdict.root_cause.message == "NotImplementedError"
    assert {file: file.read_bytes() for file in before} == before
    assert not list(mine.rglob("helper*"))
    command = Path(attempt.manifest["nodes"][0]["command"][0])
    assert os.fsencode(mine) not in command.read_bytes()


def test_the_longest_unused_environment_goes_first_and_a_held_one_never(bench, pypi):
    for version in ("0.20.0", "0.21.0", "0.22.0", "0.20.0"):
        Path(resolve(bench, version).python).with_name("ballast").write_bytes(os.urandom(5_000_000))
    cache.release_all()
    keep_under(20_000_000)
    assert installed() == ["0.20.0", "0.21.0", "0.22.0"]
    keep_under(13_000_000)
    assert installed() == ["0.20.0", "0.22.0"]

    in_use = next(entry for entry in cache.entries("environments") if "0.22.0" in entry.name)
    script = (
        f"from harness.core.cache import *; hold(Path({str(in_use)!r})); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as holder:
        holder.stdout.readline()
        keep_under(0)
        assert installed() == ["0.22.0"]
        holder.kill()
    keep_under(0)
    assert installed() == []
    assert not list((bench.folder / "cache").rglob("*.py"))


def test_nothing_is_said_of_a_release_that_is_cached(bench, pypi, capsys):
    resolve(bench, "0.20.0")
    assert "Installing vllm 0.20.0" in capsys.readouterr().err
    resolve(bench, "0.20.0")
    assert not ABOUT_FETCHING.search(capsys.readouterr().err)


def test_the_next_candidate_is_fetched_while_one_runs(bisect, bench, pypi):
    (bench.folder / "pyproject.toml").write_text('[tool.vllm-harness]\ncache-limit = "1kB"\n')
    ahead = "cache/environments/vllm-0.20.0-*/bin/python"
    command = f"until ls {ahead}; do sleep 0.05; done; exit 1"
    command = f"timeout 60 sh -c '{command}'"
    found = bisect("--run", command, "--device", "cuda", "--versions", "0.20.0,0.22.0")
    assert (found.outcome, found.error["summary"]) == ("good-end-fails", "exit code 1")
    assert "Installing vllm 0.20.0" not in found.progress
    assert installed() == ["0.20.0"]


def test_a_fetch_that_is_called_off_leaves_nothing(bench, pypi, serve, monkeypatch):
    asked, ended = threading.Event(), threading.Event()

    class Stalling(IndexHandler):
        def do_GET(self):
            if self.path.endswith(".whl"):
                asked.set()
                ended.wait(60)
            else:
                super().do_GET()

    monkeypatch.setenv("PIP_INDEX_URL", serve(lambda *a: Stalling(*a, directory=pypi)))
    prefetcher = Prefetcher()
    prefetcher.start("0.20.0", bench.settings(vllm="0.20.0", device="cuda"))
    wait_until(asked.is_set)
    prefetcher.make_way_for("0.21.0")
    ended.set()
    assert not any(path.is_dir() for path in (bench.folder / "cache/environments").iterdir())
