"""Trials on SSH hosts: a sample of the faults of any run, and those of the connections."""

import random
import signal
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby, product

from campaign.accidents import Accident
from campaign.runner import Runner
from campaign.trial import MACHINE, Trial
from fixtures.ssh import private_hosts

# Of the accidents of any run, those that do not reach for this host's own processes or disks.
_OF_ANY_RUN = ("-to-command", "-to-pool:", "-to-pytest", "-at-random", "-between-", "clean-")
# Words in the command line of each process that a node depends on.
_PROCESSES = {
    "ssh": "StrictHostKeyChecking",
    "lease-holder": "harness.run.ssh_host",
    "carrier": "harness.backends.ssh.node",
    "remote-supervisor": "from supervisor.main",
}


def _kill(words: str, runner: Runner) -> None:
    runner.start()
    runner.reach_gate()
    found = [one for one in runner.processes() if words in " ".join(one.info["cmdline"] or ())]
    found[int(runner.trial.chance * len(found))].send_signal(signal.SIGKILL)
    runner.open_gate()  # so a run that does not notice goes on to pass


def _cut_link(runner: Runner) -> None:
    """On hosts of its own, since other trials need theirs."""
    runner.hosts = runner.enter_context(private_hosts(runner.folder.parent))
    runner.start()
    runner.reach_gate()
    runner.hosts.link("h1" if runner.trial.chance < 0.5 else "h2", "down")
    runner.open_gate()
    runner.was_killed = True  # the host ends its node when it notices, and not when we do


ACCIDENTS = {
    **{
        f"SIGKILL-to-{name}": Accident(partial(_kill, words), MACHINE, runtimes=("ssh",))
        for name, words in _PROCESSES.items()
    },
    "cut-link": Accident(_cut_link, MACHINE, runtimes=("ssh",)),
}


def trials(local: Iterable[Trial], chance: random.Random) -> Iterator[Trial]:
    """Takes each fault of the local trials in each phase, on one of its ranks."""

    def without_rank(trial: Trial) -> list[str]:
        return [word for word in trial.name.replace(":", " ").split() if not word.isdigit()]

    for _, alike in groupby(sorted(local, key=without_rank), without_rank):
        trial = chance.choice(list(alike))
        if not trial.accident or any(words in trial.name for words in _OF_ANY_RUN):
            can_split = "pp" not in trial.parallel and not trial.node_per_rank
            keys = {"nodes": 2} if can_split and chance.random() < 0.5 else {}
            name = trial.name.replace(" local", " ssh")
            yield replace(trial, name=name, runtime="ssh", keys=keys)
    for (name, accident), moment in product(ACCIDENTS.items(), ("startup", "load", "shutdown")):
        yield Trial(
            name=f"{name}:{moment} ssh",
            runtime="ssh",
            expected=accident.expected,
            parallel={"dp": 2},
            faults=(f"gate:{chance.randrange(2)}:{moment}",),
            keys={"nodes": 2},
            accident=name,
            chance=chance.random(),
        )
