"""Real vLLM on the CPU, from inside an image file, through real Slurm and Apptainer."""

import json
import os
import shutil
import subprocess
import sysconfig
from functools import partial
from pathlib import Path

import pytest

from fixtures.apptainer import VARIABLES, add_programs, require_apptainer
from fixtures.slurm import private_slurm
from harness.backends.apptainer import write_skeleton
from harness.scenario.settings import Settings
from harness.targets.resolve import Resolver
from tests.support import ALL_PASSED, COMMAND, execute

pytestmark = pytest.mark.real_vllm


def build_image(folder):
    """It has vLLM and its Python. For the compiler and the libraries, a scenario mounts /usr."""
    target, _ = Resolver(Settings(vllm="community-cpu:0.32.0", runtime="local"), "cpu").resolve()
    root, environment = folder / "root", Path(target.python).parents[1]
    write_skeleton(root)
    for place in ("usr/bin", "usr/lib", "usr/lib64", ".singularity.d/env"):
        (root / place).mkdir(parents=True)
    python = Path(os.path.realpath(target.python))
    copy = partial(shutil.copytree, symlinks=True, copy_function=_link_or_copy)
    copy(environment, f"{root}{environment}")
    for tree in map(sysconfig.get_path, ("stdlib", "include")):
        copy(tree, f"{root}{tree}", ignore=shutil.ignore_patterns("site-packages", "test"))
    add_programs(root, str(python), *map(str, Path(sysconfig.get_path("stdlib")).glob("*/*.so")))
    (link := Path(f"{root}{target.python}")).unlink()
    link.symlink_to(python)
    (root / ".singularity.d/env/90-environment.sh").write_text(f"PATH={environment}/bin:$PATH\n")
    env = os.environ | {"APPTAINER_MKSQUASHFS_ARGS": "-comp lz4"}
    subprocess.run(["apptainer", "-q", "build", folder / "vllm.sif", root], env=env, check=True)
    shutil.rmtree(root)
    return folder / "vllm.sif"


def _link_or_copy(old, new):
    (os.link if os.stat(old).st_dev == os.stat(Path(new).parent).st_dev else shutil.copy2)(old, new)


def test_two_engines_pass_as_two_containers_of_one_job(tmp_path, monkeypatch):
    require_apptainer()
    image = build_image(tmp_path)
    (tmp_path / "pyproject.toml").write_text(
        '[tool.vllm-harness]\nslurm-containers = "apptainer"\n'
    )
    (scenario := tmp_path / "scenarios/boxed.yaml").parent.mkdir()
    scenario.write_text("model: tiny-dense\nparallel: {dp: 2}\nnodes: 2\nmounts: [/usr]\n")
    monkeypatch.chdir(tmp_path)
    options = ("--runtime", "slurm", "--vllm", f"image:{image}", "--device", "cpu", "--json")
    with private_slurm() as slurm:
        for name, value in (slurm.variables | VARIABLES).items():
            monkeypatch.setenv(name, value)
        done = execute(COMMAND, "run", "boxed", *options)
        print(done.stderr)
        assert (len(slurm.jobs()), slurm.live_jobs()) == (1, [])
    (attempt,) = json.loads(done.stdout)["attempts"]
    assert (attempt["verdict"]["outcome"], attempt["verdict"]["checks"]) == ("passed", ALL_PASSED)
    folder = next(tmp_path.glob(f"results/*/{attempt['folder']}"))
    manifest = json.loads((folder / "manifest.json").read_text())
    assert [node["host"] for node in manifest["nodes"]] == ["n1", "n2"]
    assert (manifest["target"]["image_name"], manifest["target"]["mounts"]) == (str(image), [])
