"""Patches over environments, images and pull requests' bases, with the test double."""

import os
import py_compile
import secrets
import shutil
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import pytest

from fixtures.bundles import image_archive, make_environment, publish_wheel
from fixtures.github import GitHub, commit, git
from harness.analysis.reports.terminal import describe
from harness.core import cache
from harness.core.errors import MachineError, UnavailableError, UsageError
from harness.core.plan import NodeNeeds
from harness.core.target_spec import parse_spec
from harness.nightly.observation import RecordedBuild
from harness.run.spec import RunSpec
from harness.targets import pull_request
from harness.targets.eviction import keep_under
from harness.targets.pull_request import base_of
from harness.targets.resolve import Resolver
from tests.support import REPOSITORY

DOUBLE = REPOSITORY / "fixtures/double"
WORKER = (DOUBLE / "vllm/worker.py").read_text()
START = "    _start(args, rank)\n"
MARKED = {"vllm/worker.py": WORKER.replace(START, f'{START}    log(f"patched rank {{rank}}")\n')}


@pytest.fixture
def clone(tmp_path):
    folder = shutil.copytree(DOUBLE, tmp_path / "clone", ignore=shutil.ignore_patterns("*.pyc"))
    git(folder, "init", "-q", "-b", "main")
    commit(folder, {".gitignore": "*.pyc\n", "vllm/v.py": "V = 1\n", "vllm/gone.py": "G = 1\n"})
    return folder


@pytest.fixture
def patch(clone):
    def patch(files):
        commit(clone, files)
        file = clone.with_name("my.patch")
        file.write_text(git(clone, "diff", "HEAD~"))
        git(clone, "reset", "-q", "--hard", "HEAD~")
        return file

    return patch


def resolve(bench, **options):
    return Resolver(bench.settings(**options), "cuda").resolve()[0]


def contents(folder):
    return {f: f.read_bytes() for f in folder.rglob("*") if f.is_file() and f.suffix != ".pyc"}


def ranks_are_patched(attempt):
    logs = [(attempt.folder / f"ranks/rank{rank}.log").read_text() for rank in (0, 1)]
    return [f"patched rank {rank}" in log for rank, log in enumerate(logs)] == [True, True]


@pytest.mark.slow
def test_every_rank_runs_the_patch_and_every_output_says_so(bench, patch, capsys):
    file, before = patch(MARKED | {"docs/x.md": "x\n"}), contents(bench.double)
    attempt = bench.run(options={"patch": file})
    assert attempt.verdict.outcome == "passed"
    assert ranks_are_patched(attempt)
    assert contents(bench.double) == before
    (recorded,) = attempt.manifest["target"]["patches"]
    assert recorded["diff"] == file.read_text()
    version = f"0.32.0+patch.{recorded['digest']}"
    assert version in describe(attempt)
    assert attempt.properties["vllm_version"] == version
    assert "no part of a running vLLM: docs/x.md" in capsys.readouterr().err


@pytest.mark.slow
def test_nothing_brings_back_the_code_of_an_editable_original(bench, clone, patch):
    """Not bytecode that is never checked, nor the working folder, nor an editable's hook."""
    file = patch({"vllm/v.py": "V = 2\n", "vllm/gone.py": None})
    mine = make_environment(bench.folder / "mine", "0.32.0")
    site = next(mine.glob("lib/*/site-packages"))
    shutil.rmtree(site / "vllm")
    (site / "__editable__.vllm-0.32.0.pth").write_text("import __editable___vllm_0_32_0_finder\n")
    (site / "__editable___vllm_0_32_0_finder.py").write_text(
        "import sys; from importlib.machinery import PathFinder as P\n"
        f"root = {str(clone)!r}\n"
        "class F: find_spec = lambda n, *_: P.find_spec(n, [root + '/vllm' * ('.' in n)])\n"
        "sys.meta_path.append(F)\n"
    )
    for name in ("v", "gone"):
        unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
        pyc = clone / f"vllm/__pycache__/{name}.{sys.implementation.cache_tag}.pyc"
        py_compile.compile(clone / f"vllm/{name}.py", pyc, invalidation_mode=unchecked)
    tool = mine / "bin/ray"
    tool.write_text(
        f"#!{mine}/bin/python\nimport importlib.util as u, sys; sys.path.insert(0, '')\n"
        "from vllm.v import V; print(V, bool(u.find_spec('vllm.gone')))\n"
    )
    tool.chmod(0o755)

    def seen_by(python):
        env = {"PYTHONPATH": str(clone), "PATH": os.defpath}
        return subprocess.check_output(Path(python).with_name("ray"), cwd=clone, env=env, text=True)

    options = {"vllm": f"python:{mine}", "patch": file}
    first = resolve(bench, **options)
    assert (seen_by(first.python), seen_by(tool)) == ("2 False\n", "1 True\n")
    (clone / "vllm/worker.py").write_text("edited = True\n")
    pythons = (first.python, resolve(bench, **options).python)
    workers = [next(Path(p).parents[1].glob("lib/*/*/vllm/worker.py")).read_text() for p in pythons]
    assert workers == [WORKER, "edited = True\n"]


@pytest.mark.slow
def test_an_overlay_has_the_additions_is_cached_by_content_and_can_go(bench, site, patch):
    publish_wheel(site / "pypi", "helper", "2.0")
    file, before = patch(MARKED), contents(bench.double)
    target = resolve(bench, patch=file, additions=["helper==2.0"])
    again = resolve(bench, patch=file.rename(file.with_name("b")), additions=["helper==2.0"])
    assert (target.packages["helper"], again.python) == ("2.0", target.python)
    cache.release_all()
    keep_under(0)
    assert cache.entries("environments") == []
    assert contents(bench.double) == before


def test_bad_python_is_an_error_before_anything_starts(bench, patch):
    attempt = bench.run(options={"patch": patch({"vllm/new.py": "def (\n"})})
    assert attempt.verdict.outcome == "error"
    assert "nodes" not in attempt.manifest
    assert "vllm/new.py is not valid Python" in describe(attempt)


def test_history_tells_a_patched_build_from_its_base():
    plain = {"spec": "0.32.0", "version": "0.32.0"}
    base, one, other = (
        RecordedBuild.of(
            plain | {"patches": [{"source": "/p", "digest": digest} for digest in digests]}
        )
        for digests in ([], ["aa"], ["bb"])
    )
    assert len({base, one, other}) == len({b.channel for b in (base, one, other)}) == 3
    assert (str(one), one.revision, one.pinned) == ("0.32.0 with patch aa", None, "0.32.0")


def test_an_environment_is_patched_in_a_container(bench, patch, docker_client):
    attempt = bench.run(options={"patch": patch(MARKED), "runtime": "docker"})
    assert attempt.verdict.outcome == "passed"
    assert ranks_are_patched(attempt)


def test_an_image_gets_a_layer_and_keeps_its_settings(bench, patch, docker_client):
    api, name = docker_client.api, f"localhost/harness-test-{secrets.token_hex(4)}:1"
    settings = ['ENTRYPOINT ["vllm", "serve"]', 'CMD ["--help"]', "USER 1234"]
    api.import_image_from_data(image_archive("0.32.0"), *name.split(":"), settings)
    try:
        options = {"vllm": f"image:{name}"}
        attempt = bench.run(options=options | {"patch": patch(MARKED)})
        assert attempt.verdict.outcome == "passed"
        assert ranks_are_patched(attempt)
        layered = attempt.manifest["target"]["image_id"]
        old, new = (api.inspect_image(image)["Config"] for image in (name, layered))
        assert all(old[key] == new[key] for key in ("Entrypoint", "Cmd", "User"))
        original, runtime = Resolver(bench.settings(**options), "cpu").resolve()
        script = "import vllm.worker as w; print('patched rank' in open(w.__file__).read())"
        assert runtime.run_python(NodeNeeds("", "python3", original.image_id), script) == "False\n"
        cache.release_all()
        keep_under(0)
        assert layered not in api.images(quiet=True)
        assert api.inspect_image(name)
    finally:
        api.remove_image(name, force=True)


@pytest.fixture
def github(clone, site, serve, monkeypatch):
    github = GitHub(clone)
    monkeypatch.setenv("VLLM_HARNESS_GITHUB_API", serve(github.handler()))
    for name in ("GH_TOKEN", "GITHUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    return github


def propose(clone, files):
    """On no branch of the repository, as a fork's commit is."""
    git(clone, "checkout", "-q", "--detach")
    head = commit(clone, files)
    git(clone, "checkout", "-q", "main")
    return head


@pytest.mark.slow
def test_a_push_does_not_reach_a_nights_later_shard(bench, site, clone, github):
    def origin(night):
        pull_request._pull.cache_clear()  # as in another shard's process
        settings = bench.settings(night=night)
        return pull_request.pull_request(parse_spec("pr:7"), "cuda", settings).patch.origin

    start = commit(clone, {})
    publish_wheel(site / "wheels" / start, "vllm", "0.33.0.dev1")
    github.open(7, start, propose(clone, MARKED))
    first = origin("n1")
    github.open(7, start, propose(clone, {"vllm/pushed.py": "late = 1\n"}))
    assert origin("n1") == first != origin("n2")


@pytest.mark.slow
def test_a_pull_request_is_laid_over_its_merge_base(bench, site, clone, github, patch):
    stale, start = commit(clone, {}), commit(clone, {"csrc/a.cu": "before\n"})
    github.open(7, stale, propose(clone, MARKED))
    tip = commit(clone, {"csrc/a.cu": "after\n"})
    for number, built in enumerate((stale, start, tip)):
        publish_wheel(site / "wheels" / built, "vllm", f"0.33.0.dev{number}")
    assert base_of("pr:7", "cuda", bench.settings()) == start
    assert base_of("0.32.0", "cpu", bench.settings()) is None
    github.open(7, tip, propose(clone, {"vllm/pushed.py": "late = 1\n"}))
    target = resolve(bench, vllm="pr:7", patch=patch({"vllm/mine.py": "mine = 1\n"}))
    assert target.spec == start
    assert target.version.startswith("0.33.0.dev1+patch.")
    assert [p.files for p in target.patches] == [("vllm/worker.py",), ("vllm/mine.py",)]
    package = next(Path(target.python).parents[1].glob("lib/*/*/vllm"))
    assert "patched rank" in (package / "worker.py").read_text()
    assert (package / "mine.py").exists()
    build = RecordedBuild.of(asdict(target))
    manifest = {"target": asdict(target), "model": {}, "device": "cpu", "runtime": "local"}
    flags = RunSpec.from_manifest(manifest, build.pinned).flags()
    assert flags[:4] == ["--vllm", "pr:7", "--patch", str(bench.folder / "my.patch")]


def test_a_merged_request_without_a_build_takes_the_nearest(bench, site, clone, github, capsys):
    built, _, start = (commit(clone, {}) for _ in range(3))
    github.open(7, start, commit(clone, MARKED), "closed")
    publish_wheel(site / "wheels" / built, "vllm", "0.33.0")
    assert base_of("pr:7", "cuda", bench.settings()) == built
    assert "2 commits earlier" in capsys.readouterr().err
    with pytest.raises(UnavailableError, match="have a build for cpu"):
        base_of("pr:7", "cpu", bench.settings())


def test_a_request_that_cannot_be_had_says_why(bench, clone, github, monkeypatch):
    def fails(spec, kind, message):
        with pytest.raises(kind, match=message):
            resolve(bench, vllm=spec)

    github.open(7, commit(clone, {}), propose(clone, MARKED | {"csrc/a.cu": "new\n"}))
    fails("pr:7", UsageError, r"pr:7 .* changes native code \(csrc/a.cu\)")
    fails("pr:8", UsageError, "no such pull request")
    fails("pr:../7", UsageError, "goes by its number")
    reset = str(int(time.time()) + 630)
    github.refusal = 403, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": reset}
    fails("pr:7", MachineError, "rate limit .* 10 min .* set GITHUB_TOKEN")
    monkeypatch.setenv("GITHUB_TOKEN", "made-up")
    github.refusal = 429, {"retry-after": "30"}
    fails("pr:7", MachineError, "try again in 30 s$")
    github.refusal = 401, {}
    fails("pr:7", MachineError, "does not accept the token in GITHUB_TOKEN$")
    assert github.authorizations[-3:] == [None, "Bearer made-up", "Bearer made-up"]
    assert cache.entries("environments") == []
