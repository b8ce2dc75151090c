"""The campaign's own folder, double and engine, and one trial there from start to audit."""

import queue
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from campaign import audit, ray_trials, ssh_trials
from campaign.accidents import ACCIDENTS
from campaign.engine import Engine
from campaign.runner import PATIENCE, Runner
from campaign.trial import PASSES, Trial
from fixtures.bundles import add_packages_for_roles, add_ray, add_torch, make_environment
from fixtures.ssh import Hosts, private_hosts

# Trials share no leases, or they would take turns on the cores. So each has ports of its own.
_PORT_RANGES = [f"{low}-{low + 499}" for low in range(10_000, 20_000, 500)]


class Site:
    def __init__(
        self, folder: Path, engine: Engine | None, hosts: Hosts | None, evidence: Path | None
    ) -> None:
        self._folder, self._engine, self._hosts, self._evidence = folder, engine, hosts, evidence
        self._ports: queue.Queue[str] = queue.Queue()
        for ports in _PORT_RANGES:
            self._ports.put(ports)

    def run(self, trial: Trial) -> list[str]:
        """The flaws that the trial shows in the harness."""
        ports, engine = self._ports.get(), self._engine if trial.runtime == "docker" else None
        with Runner(trial, self._folder, ports, engine) as runner:
            runner.hosts = self._hosts if trial.runtime == "ssh" else None
            try:
                flaws = _play(runner)
            except (RuntimeError, subprocess.TimeoutExpired) as error:
                flaws = [f"no trial: {error}"]
            if flaws and self._evidence:
                kept = self._evidence / trial.name.replace(" ", "-").replace(":", "-")
                runner.results.mkdir(exist_ok=True)
                shutil.copytree(runner.results, kept, dirs_exist_ok=True)
                shutil.copy(runner.folder / "output", kept)
        shutil.rmtree(runner.folder)
        self._ports.put(ports)
        return flaws


def _play(runner: Runner) -> list[str]:
    trial = runner.trial
    accidents = ACCIDENTS | ray_trials.ACCIDENTS | ssh_trials.ACCIDENTS
    accidents[trial.accident].happen(runner) if trial.accident else runner.start()
    runner.harness.wait(PATIENCE)
    flaws = audit.flaws(runner, trial.expected)
    if runner.mend:
        runner.mend()
        runner.was_killed = False
        runner.start()
        runner.harness.wait(PATIENCE)
        flaws += [f"{flaw} (in the next run)" for flaw in audit.flaws(runner, PASSES)]
    return list(dict.fromkeys(flaws))


@contextmanager
def open_site(
    with_docker: bool, evidence: Path | None = None, with_ssh: bool = False
) -> Iterator[Site]:
    """`evidence` gets the results of each trial that shows a flaw."""
    with ExitStack() as stack:
        # A short name, since the paths of sockets end at 107 bytes.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="c", dir="/tmp")))
        double = add_ray(add_torch(make_environment(folder / "double", "0.32.0")))
        add_packages_for_roles(double)
        engine = Engine(folder / "e") if with_docker else None
        if engine:
            stack.callback(engine.close)
            engine.start()
        hosts = stack.enter_context(private_hosts(folder)) if with_ssh else None
        yield Site(folder, engine, hosts, evidence)
