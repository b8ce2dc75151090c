"""All shards of a night run the same vLLM, though its name moves between their starts."""

import io
import tarfile
import time

import pytest

from fixtures.bundles import publish_wheel
from fixtures.registry import registry_of, write_credential_helper
from harness.core import downloads
from harness.core.target_spec import parse_spec
from harness.targets.containers import Containers
from harness.targets.pins import Pins
from harness.targets.resolve import Resolver

OLD, NEW = "a" * 40, "b" * 40


def resolve(bench, vllm, night, **options):
    return Resolver(bench.settings(vllm=vllm, night=night, **options), "cpu").resolve()[0]


def test_the_first_answer_holds_for_its_night_and_two_days(bench, monkeypatch):
    def agreed(night, value):
        return Pins(bench.settings(night=night)).agree("latest", lambda: value)

    assert (agreed(None, "0"), (bench.folder / "results").exists()) == ("0", False)
    assert [agreed("n1", "1"), agreed("n2", "2"), agreed("n1", "3")] == ["1", "2", "1"]
    later = time.time() + 49 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert agreed("n1", "4") == "4"


def test_a_dry_run_follows_the_nights_answer_and_pins_none(bench):
    pins = Pins(bench.settings(night="n1"))
    with downloads.only_noted():
        assert pins.agree("latest", lambda: "1") == "1"
    assert not (bench.folder / "results").exists()
    assert pins.agree("latest", lambda: "2") == "2"
    with downloads.only_noted():
        assert pins.agree("latest", lambda: "3") == "2"


def publish_nightly(site, commit, version):
    """As vLLM's index has it: `nightly` links to the wheel in the commit's folder."""
    wheel = publish_wheel(site / f"wheels/{commit}/cpu", "vllm", version)
    (page := site / "wheels/nightly/cpu/vllm").mkdir(parents=True, exist_ok=True)
    link = f"../../../{commit}/cpu/vllm/{wheel.name}"
    (page / "index.html").write_text(f'<a href="{link}">{wheel.name}</a>')


@pytest.mark.slow
def test_a_later_shard_on_another_machine_gets_the_same_wheels(bench, site, monkeypatch, ask):
    publish_nightly(site, OLD, "0.32.0.dev1")
    publish_wheel(site / "pypi", "vllm", "0.31.0")
    publish_wheel(site / "wheels/0.31.0/cpu", "vllm", "0.31.0")
    first = [resolve(bench, name, "n1").spec for name in ("nightly", "latest")]
    assert first == [OLD, "0.31.0"]
    publish_nightly(site, NEW, "0.32.0.dev2")
    publish_wheel(site / "pypi", "vllm", "0.32.0")
    monkeypatch.setenv("VLLM_HARNESS_CACHE", str(bench.folder / "another-cache"))
    later = [resolve(bench, name, "n1").version for name in ("nightly", "latest")]
    assert later == ["0.32.0.dev1", "0.31.0"]
    assert resolve(bench, "nightly", "n2").version == "0.32.0.dev2"
    now = [ask("resolve", "--device=cpu", f"--vllm={name}").vllm for name in ("nightly", "latest")]
    assert now == [NEW, "0.32.0"]


@pytest.mark.slow
def test_a_mirror_without_commits_still_runs_and_says_what_is_at_stake(bench, site, capsys):
    publish_wheel(site / "wheels/nightly/cpu", "vllm", "0.32.0.dev1")
    assert resolve(bench, "nightly", "n1").version == "0.32.0.dev1"
    assert "other shards may not have" in capsys.readouterr().err


def layer(file):
    buffer, entry = io.BytesIO(), tarfile.TarInfo(file)
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(entry)
    return buffer.getvalue()


def test_a_later_shard_pulls_the_first_ones_image(bench, docker_client, serve, monkeypatch, ask):
    old, new = registry_of(layer("old")), registry_of(layer("new"))

    kept = set()  # the old image's digests, under which a registry goes on serving it

    class Moving(old):
        has_moved = False

        def do_GET(self):
            (new if self.has_moved and self.path.rpartition("/")[2] not in kept else old).do_GET(
                self
            )

        def send_header(self, keyword, value):
            if keyword == "Docker-Content-Digest" and not self.has_moved:
                kept.add(value)
            super().send_header(keyword, value)

        do_HEAD = do_GET

    registry = serve(Moving).removeprefix("http://")
    write_credential_helper(bench.folder, registry)
    monkeypatch.setenv("DOCKER_CONFIG", str(bench.folder))
    monkeypatch.setenv("PATH", str(bench.folder), prepend=":")
    table = f'[tool.vllm-harness]\nimage-repository = "{registry}/vllm"\n'
    (bench.folder / "pyproject.toml").write_text(table)

    def image_of(night):
        containers = Containers(bench.settings(night=night))
        return containers._image_of_the_night(parse_spec("nightly"), name)

    def remove_images():
        for image in docker_client.images.list(f"{registry}/vllm-cpu"):
            docker_client.images.remove(image.id, force=True)

    try:
        fixed = ask("resolve", "--device=cpu", "--vllm=nightly").vllm
        name, _, digest = fixed.removeprefix("image:").partition("@")
        with downloads.only_noted(), pytest.raises(downloads.NotInstalled, match="nightly"):
            image_of("n1")
        first = image_of("n1")
        assert first.digest == f"{registry}/vllm-cpu@{digest}"
        remove_images()
        Moving.has_moved = True
        with downloads.only_noted(), pytest.raises(downloads.NotInstalled, match=digest):
            image_of("n1")
        assert image_of("n2").id != first.id
        assert image_of("n1") == first
    finally:
        remove_images()
