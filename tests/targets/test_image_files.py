"""Which file an image's name leads to. A script stands in for the converter."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from fixtures.apptainer import write_pyxis
from fixtures.registry import PASSWORD, USER, write_credential_helper
from harness.backends.image_file import ImageFile
from harness.backends.slurm.containers import step_for
from harness.core import cache
from harness.core.errors import MachineError, UnavailableError, UsageError
from harness.core.plan import NodeNeeds
from harness.core.target import Target
from harness.targets import overlay_script, registry
from harness.targets.image_files import PyxisImages
from harness.targets.registry import Reference
from harness.targets.resolve import Resolver

DIGEST = "sha256:" + "0" * 64


@pytest.fixture
def fetch(bench, tags, monkeypatch):
    (bench.folder / "converted").write_bytes(os.urandom(100_000))
    imports = write_pyxis(bench.folder / "bin", bench.folder / "converted")
    monkeypatch.setenv("PATH", f"{imports.parent}:{os.environ['PATH']}")

    def fetch(name, can_move=True, **options):
        images = PyxisImages(bench.settings(**options))
        return images._image(name, Target.expected("", ""), can_move)

    fetch.imported = lambda: [row.partition("vllm:")[2] for row in imports.read_text().split()]
    return fetch


def test_a_tag_is_converted_again_only_once_it_has_moved(fetch, tags):
    name = f"{tags.repository}:stable"
    old = tags.push("stable", b"old")
    first = fetch(name)
    assert fetch(name) == first == (ImageFile(name, first.file.path), f"{tags.repository}@{old}")
    new = tags.push("stable", b"new")
    assert fetch(name).file.path != first.file.path
    assert fetch(f"{name}@{old}").file.path == first.file.path
    assert fetch.imported() == [old, new]


def test_a_night_keeps_what_the_tag_was(fetch, tags):
    name, old = f"{tags.repository}:nightly", tags.push("nightly", b"old")
    fetch(name, night="1")
    new = tags.push("nightly", b"new")
    assert [fetch(name, night=night).digest.split("@")[1] for night in "12"] == [old, new]


def test_without_its_registry_only_a_release_comes_from_the_cache(fetch, tags):
    name, digest = f"{tags.repository}:v1", tags.push("v1", b"")
    image = fetch(name)
    tags.is_down = True
    assert fetch(name, can_move=False) == image
    with pytest.raises(MachineError, match=f"503.*name as {tags.repository}@{digest}"):
        fetch(name)
    with pytest.raises(MachineError, match="cannot look up") as error:
        fetch(f"{tags.repository}:v2", can_move=False)
    assert not isinstance(error.value, UnavailableError)  # or a search would take the wheel


def test_the_longest_unused_file_makes_room(fetch, tags):
    files = []
    for tag in "abc":
        tags.push(tag, tag.encode())
        files.append(Path(fetch(f"{tags.repository}:{tag}", cache_limit=150_000).file.path))
        cache.release_all()
    assert [file.exists() for file in files] == [False, True, True]


def test_an_own_file_is_known_by_its_content(fetch, bench):
    (file := bench.folder / "own.sqsh").write_text("one")
    first = fetch("own.sqsh")
    file.write_text("other")
    assert first.file.path == str(file)
    assert fetch("own.sqsh").digest != first.digest
    with pytest.raises(UnavailableError, match="there is no image file"):
        fetch("gone.sqsh")
    with pytest.raises(UsageError, match=r"Pyxis takes a \.sqsh file"):
        fetch("own.sif")


@pytest.mark.filterwarnings("ignore:docker-credential-harness-test not installed")
def test_a_login_is_found_where_docker_or_enroot_keep_it(bench, tags, monkeypatch):
    name, host = f"{tags.repository}:1", tags.repository.partition("/")[0]
    pinned = f"{tags.repository}@{tags.push('1', b'')}"
    with pytest.raises(UnavailableError, match="there is no image"):
        registry.pinned(f"{tags.repository}:2")
    monkeypatch.delenv("APPTAINER_DOCKER_PASSWORD")
    for variable in ("DOCKER_CONFIG", "ENROOT_CONFIG_PATH", "APPTAINER_CONFIGDIR"):
        monkeypatch.setenv(variable, str(bench.folder))
    (bench.folder / "config.json").write_text("{}")
    with pytest.raises(MachineError, match="denies access"):
        registry.pinned(name)

    monkeypatch.setenv("OUR_PASSWORD", PASSWORD)
    (own := bench.folder / ".credentials").write_text(
        f"machine {host} login {USER} password $OUR_PASSWORD\n"
    )
    assert registry.pinned(name) == pinned
    own.unlink()
    write_credential_helper(bench.folder, host)
    monkeypatch.setenv("PATH", f"{bench.folder}:{os.environ['PATH']}")
    assert registry.pinned(name) == pinned


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("ubuntu", ("registry-1.docker.io", "library/ubuntu", "latest", None)),
        ("ours:1", ("registry-1.docker.io", "library/ours", "1", None)),
        (
            "docker.io/vllm/vllm-openai:v1.2",
            ("registry-1.docker.io", "vllm/vllm-openai", "v1.2", None),
        ),
        (f"localhost:5000/a/b:c@{DIGEST}", ("localhost:5000", "a/b", "c", DIGEST)),
    ],
)
def test_a_name_is_read_as_docker_reads_it(name, parts):
    assert Reference.of(name)[1:] == parts


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"runtime": "slurm", "vllm": "image:a/b"}, "unless slurm-containers is set"),
        ({"runtime": "docker", "vllm": "image:a.sif"}, "needs the apptainer or slurm runtime"),
    ],
)
def test_an_image_is_refused_where_nothing_runs_it(bench, options, cause):
    with pytest.raises(UsageError, match=cause):
        Resolver(bench.settings(**options), "cpu")


def test_pyxis_is_told_of_gpus_and_refuses_a_path_that_it_would_split():
    needs = NodeNeeds("node", "python3", DIGEST, recipe=ImageFile("", "/a.sqsh").recipe)
    steps = [step_for("pyxis", needs, [], has_gpus) for has_gpus in (True, False)]
    assert [step.env["NVIDIA_VISIBLE_DEVICES"] for step in steps] == ["all", "void"]
    with pytest.raises(MachineError, match="cannot mount /a,b"):
        step_for("pyxis", NodeNeeds(**vars(needs) | {"read_only": ("/a,b",)}), [], False)


def test_a_package_hides_its_old_files_and_none_of_its_neighbours(tmp_path, monkeypatch, capsys):
    def install(site, record, *files):
        name, version = record.split("-")
        files = (*files, f"{record}.dist-info/METADATA")
        for file in files:
            (site / file).parent.mkdir(parents=True, exist_ok=True)
            (site / file).write_text(f"Name: {name}\nVersion: {version}\n")
        (site / f"{record}.dist-info/RECORD").write_text("".join(f"{f},,\n" for f in files))

    site, new = tmp_path / "site", tmp_path / "new"
    install(site, "nccl-1", "nvidia/__init__.py", "nvidia/nccl/old.so", "dropped.py")
    install(site, "cublas-1", "nvidia/cublas/own.so")
    install(new, "nccl-2", "nvidia/nccl/new.so")
    install(new, "extra-1", "extra/__init__.py")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(overlay_script, "sysconfig", SimpleNamespace(get_path=lambda _: str(site)))
    overlay_script.place_packages(str(new))

    places = {name: name for name in ("nvidia/nccl", "extra", "extra-1.dist-info")}
    places["nccl-1.dist-info"] = "nccl-2.dist-info"
    assert json.loads(capsys.readouterr().out) == {
        "places": {f"{site}/{place}": name for place, name in places.items()},
        "left": [f"{site}/dropped.py"],
    }
