"""`run --dry-run` beside the run that it describes, and `--verbose`."""

import json
import re
import shlex
from pathlib import Path

import pytest

from fixtures.bundles import image_archive, publish_wheel
from fixtures.hub import FILES, Hub
from fixtures.slurm import private_slurm
from harness.cli.main import main
from harness.core import cache
from harness.core.text import logger
from tests.support import ABOUT_FETCHING, execute

SECRET = "w0rds-of-nobody"
IDLE = "--- /dev/null\n+++ b/vllm/idle.py\n@@ -0,0 +1 @@\n+IDLE = True\n"
_OF_ONE_RUN = re.compile(r"harness-[0-9a-f]{12}|(?<=\")[23]\d{4}(?=\")")


def started(launch):
    """What its nodes start, without ports and the served name."""
    keys = ("command", "env", "private_folders", "flags", "envs")
    nodes = [{key: node.get(key) for key in keys} for node in launch["nodes"]]
    return json.loads(_OF_ONE_RUN.sub("", json.dumps(nodes))), launch["overrides"]


def recorded(*folder):
    return json.loads(Path(*folder, "manifest.json").read_text())


def left_behind(bench):
    folders = [bench.folder / name for name in ("results", "leases", "hub/hub")]
    return [*filter(Path.exists, folders), *cache.entries("environments"), *bench.processes()]


def test_the_text_has_a_command_that_a_shell_reads_and_no_secret(bench, capsys, monkeypatch):
    monkeypatch.setenv("DOOR", SECRET)
    monkeypatch.setenv("HF_TOKEN", f"hf_{SECRET}2")
    bench.scenario(args={"api-key": "${DOOR}"}, env={"TEXT": "a 'b' $(c)"}, mode=["eager", "graph"])
    assert main([*bench.command("run", "case", "--dry-run", "-v")[1:]]) == 0
    printed = capsys.readouterr()
    words = shlex.split(re.search(r"(?:.*\\\n)+.*", printed.out)[0].replace("\\\n", ""))
    assert {"TEXT=a 'b' $(c)", "HF_TOKEN=[masked]", "${DOOR}", "--enforce-eager"} <= {*words}
    assert SECRET not in printed.out + printed.err
    assert "SKIPPED case[graph]: graph mode needs CUDA graphs" in printed.out
    assert "1 would run, 1 skipped. Nothing was started. Nothing would be down" in printed.out
    assert left_behind(bench) == []


def test_an_error_or_nothing_to_run_is_the_exit_code_of_a_run(bench, on_double):
    bench.scenario(name="skipped", mode="graph")
    assert on_double("run", "skipped", "--dry-run").code == 3
    bench.scenario(name="sound")
    bench.scenario(name="unset", env={"KEY": "${NOT_SET}"})
    found = on_double("run", "sound", "unset", "--dry-run")
    assert (found.code, [case["outcome"] for case in found.cases]) == (3, ["would-run", "error"])


def test_a_comparison_shows_both_sides_and_installs_neither(bench, site, ask, simulate_gpus):
    simulate_gpus(2)
    bench.scenario()
    sides = ("--vllm", "0.8.0", "--vllm", "0.26.0")
    found = ask("run", "case", "--dry-run", "--device", "cuda", *sides)
    old, new = found.cases
    assert (old["side"], old["outcome"]) == ("old", "skipped")
    (launch,) = new["launches"]
    assert (launch["version"], launch["is_installed"]) == ("0.26.0", False)
    assert len(launch["nodes"][0]["gpus"]) == 2
    assert [one["what"][:11] for one in found.downloads] == ["vllm 0.26.0"]
    assert "until this vLLM is installed" in found.progress
    assert left_behind(bench) == []


@pytest.mark.slow
def test_a_patched_copy_is_not_built_nor_taken_for_its_reference(bench, on_double):
    (patch := bench.folder / "idle.patch").write_text(IDLE)
    (bench.folder / "config.json").write_text("{}")
    bench.scenario(model="../", outputs={"reference": f"python:{bench.double}"})
    (case,) = on_double("run", "case", "--dry-run", "--patch", patch).cases
    assert [(one["part"], one["is_installed"]) for one in case["launches"]] == [
        (None, False),
        ("reference", True),
    ]
    assert left_behind(bench) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "device"),
    [
        ({"nodes": 2, "shutdown": {"restart": True}}, "cuda"),
        ({"entrypoint": "offline"}, "cpu"),
    ],
    ids=["nodes", "offline"],
)
def test_a_run_starts_what_the_dry_run_has_shown(bench, ask, simulate_gpus, keys, device):
    simulate_gpus(2)
    words = ("run", bench.scenario(**keys), "--vllm", f"python:{bench.double}", "--device", device)
    (case,) = ask(*words, "--dry-run").cases
    folder = Path(ask(*words).results, "case")
    assert len(case["launches"]) == 1 + ("shutdown" in keys)
    for launch in case["launches"]:
        assert started(launch) == started(recorded(folder, launch["part"] or ""))
    (replayed,) = ask("run", folder, "--dry-run").cases
    assert started(replayed["launches"][0]) == started(recorded(folder))
    assert not (bench.folder / "results/replay").exists()


@pytest.mark.slow
def test_with_nothing_cached_it_shows_the_same_and_fetches_nothing(bench, site, serve, monkeypatch):
    publish_wheel(site / "pypi", "vllm-cpu", "0.26.0")
    monkeypatch.setenv("HF_ENDPOINT", serve(Hub))
    monkeypatch.setitem(FILES, "config.json", b'{"num_hidden_layers": 4}')
    bench.scenario("segfault:1:load", model={"name": "a/open", "weights": "dummy", "layers": 2})

    def run(*words):
        done = execute(*bench.command("run", *words, "--json"))
        assert bool(ABOUT_FETCHING.search(done.stderr)) is ("--dry-run" not in words)
        return json.loads(done.stdout)

    words = ("case", "--vllm", "community-cpu:0.26.0")
    before = run(*words, "--dry-run")
    assert [one["bytes"] for one in before["downloads"]] == [None, 14]
    assert left_behind(bench) == []
    folder = Path(run(*words)["results"], "case")
    assert started(before["cases"][0]["launches"][0]) == started(recorded(folder))

    assert main(["bundle", str(folder), "--out", "case.zip"]) == 0
    after = run("case.zip", *words[1:], "--trust", "--dry-run")
    assert (after["cases"][0]["outcome"], after["downloads"]) == ("would-run", [])
    assert not (bench.folder / "results/replay").exists()


def test_an_image_is_shown_and_not_pulled(bench, ask, docker_client):
    def dry_run(image):
        found = ask("run", "case", "--dry-run", "--vllm", f"image:{image}", "--device", "cpu")
        return found.cases[0]["launches"][0], found.downloads

    bench.scenario()
    name = f"127.0.0.1:1/double-{bench.id}"
    launch, downloads = dry_run(f"{name}:1")
    assert (launch["image"], launch["version"]) == (f"{name}:1", None)
    assert downloads == [{"what": f"the image {name}:1", "bytes": None}]
    docker_client.api.import_image_from_data(image_archive("0.32.0"), name, "1")
    try:
        launch, downloads = dry_run(f"{name}:1")
        manifest = bench.run(options={"vllm": f"image:{name}:1"}).manifest
    finally:
        docker_client.api.remove_image(f"{name}:1", force=True)
    assert (started(launch), downloads) == (started(manifest), [])
    assert manifest["model"]["folder"] in launch["nodes"][0]["mounts"]


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
def test_slurm_gets_no_job(bench, ask, monkeypatch):
    words = ("--vllm", f"python:{bench.double}", "--runtime", "slurm", "--dry-run", "-v")
    with private_slurm() as slurm:
        for name, value in slurm.variables.items():
            monkeypatch.setenv(name, value)
        found = ask("run", bench.scenario(nodes=2), *words)
    (case,) = found.cases
    assert {"sbatch", "--nodes=2", "--gres=gpu:1"} <= {*shlex.split(case["reservation"])}
    head, follower = case["launches"][0]["nodes"]
    assert (head["host"], follower["env"]["CUDA_VISIBLE_DEVICES"]) == ("<node 0>", "0")
    assert "<address of node 0>" in follower["command"]
    assert {*re.findall(r"running (\w+)", found.progress)} == {"sinfo"}


@pytest.mark.slow
def test_verbose_shows_each_step_and_no_secret(bench, on_double, monkeypatch):
    monkeypatch.setenv("DOOR", SECRET)
    file = bench.scenario(args={"api-key": f"{SECRET}-2"}, env={"WORDS": "it's ${DOOR}"})
    level, loud = logger.level, on_double("run", file, "-v")
    steps = ("the cache lacks", "has a lease on", "runs env", '"SIGTERM"', "gives up its lease")
    assert re.search(".*".join(steps), loud.progress, re.DOTALL)
    assert SECRET not in loud.progress
    assert (loud.code, logger.level) == (0, level)
    assert "DEBUG" not in on_double("run", file, "--dry-run").progress
