"""Jobs that import or look into an image for Pyxis, which starts containers only on the nodes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from harness.backends.base import Channel
from harness.backends.image_file import ImageFile
from harness.backends.slurm import cluster
from harness.backends.slurm.cluster import JobShape
from harness.backends.slurm.containers import PYXIS, Step, step_for
from harness.backends.slurm.job import Job, run_step, submitted
from harness.core import cache, downloads
from harness.core.errors import UsageError
from harness.core.plan import NodeNeeds
from harness.core.target import Target

_CORES, _MINUTES = 4, 60


def run_on_a_node(name: str, options: Sequence[str], step: Step) -> str:
    """Runs one step as a job of its own, and returns what it prints."""
    with _job(name, options) as job:
        return run_step(job, list(job.wait(name)), step, _MINUTES * 60)


@contextmanager
def _job(name: str, options: Sequence[str]) -> Iterator[Job]:
    # sbatch refuses --mem-per-gpu and --cpus-per-gpu in a job that has none.
    gpus = int(any("-per-gpu" in word for word in options))
    known = cluster.read_cluster(cluster.partitions(options))
    cores = min(_CORES, *(machine.cores for machine in known.machines))
    shape = JobShape(1, gpus, cores, min(_MINUTES, known.longest_minutes or _MINUTES))
    with submitted(cluster.sbatch_words(name, shape, options)) as job:
        yield job


class PyxisScripts:
    """Runs the harness's own scripts in an image, before a case has its job."""

    name = "slurm"

    def __init__(self, options: Sequence[str]) -> None:
        self._options = options

    async def start(self, needs: NodeNeeds) -> Channel:
        cause = "a command runs on this host, where Pyxis starts no container"
        raise UsageError(f"{cause}; give a scenario, or choose another runtime")

    def run_python(self, needs: NodeNeeds, script: str) -> str:
        if needs.read_only or needs.placed or needs.volumes:
            return self._run(needs, script)

        # The image alone decides the answer, which so is not worth queueing for again.
        def ask(folder: Path) -> None:
            (folder / "printed").write_text(self._run(needs, script))

        key = cache.digest([needs.image, needs.recipe, needs.python, script])
        return (cache.build_once(cache.entry_path("answers", key), ask) / "printed").read_text()

    def _run(self, needs: NodeNeeds, script: str) -> str:
        name = ImageFile.of(needs.recipe).name
        expected = Target.expected(Target.UNKNOWN_VERSION, "<in the image>", name)
        downloads.before_installing("", expected)  # a dry run submits nothing
        needs = replace(needs, devices=(), ulimits={})  # the case's own job checks those
        step = step_for(PYXIS, needs, [needs.python, "-c", script], has_gpus=False)
        return run_on_a_node(needs.name, self._options, step)
