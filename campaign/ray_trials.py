"""The trials on a Ray cluster of two nodes: faults of ranks, of Ray's daemons, and strangers."""

import json
import random
import select
import signal
import socket
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

from campaign.accidents import Accident
from campaign.runner import Runner
from campaign.trial import INTERRUPTED, MACHINE, PASSES, Expected, Trial

_LAYOUTS = ({"tp": 2}, {"pp": 2}, {"dp": 2}, {"tp": 2, "pp": 2}, {"dp": 2, "tp": 2})
_OF_A_RANK = ("sigkill", "segfault", "exception", "quiet-illegal-access", "exit-0", "freeze")
_OF_THE_CLUSTER = {
    "ray-leaves-agent:0": Expected(("failed",), ("resource-leak",), phase="shutdown"),
    "ray-leaves-agent:1": Expected(("failed",), ("resource-leak",), phase="shutdown"),
    "daemonise:1:load": Expected(("failed",), ("resource-leak",), phase="shutdown"),
    "deaf-server": Expected(("failed",), ("hang",), phase="shutdown"),
    "all-on-the-head": Expected(("failed",), ("wrong-topology",), phase="startup"),
    "ray-fails:0": MACHINE,
    "ray-fails:1": MACHINE,
}


def _signal_daemon(name: str, number: int, runner: Runner) -> None:
    runner.start()
    runner.reach_gate()
    found = [p for p in runner.processes() if f"/{name} " in " ".join(p.info["cmdline"])]
    found[int(runner.trial.chance * len(found))].send_signal(number)


def _kill_harness(runner: Runner) -> None:
    runner.start()
    runner.reach_gate()
    runner.was_signalled = runner.was_killed = True
    runner.harness.kill()


def _beside_a_stranger(runner: Runner) -> None:
    """The shell and Ray's own file both name a listener, which must hear nothing."""
    stranger = runner.enter_context(socket.create_server(("127.0.0.1", 0)))
    address = "{}:{}".format(*stranger.getsockname())
    (folder := runner.temp / "ray").mkdir(parents=True)
    (folder / "ray_current_cluster").write_text(address)
    runner.env |= dict.fromkeys(("RAY_ADDRESS", "RAY_REDIS_ADDRESS"), address)
    runner.env |= {"RAY_TMPDIR": str(runner.temp), "RAY_AUTH_TOKEN": "the-strangers-token"}
    runner.start()
    runner.wait_for(lambda: any(runner.results.glob("*/*/verdict.json")))
    if select.select([stranger], [], [], 0)[0]:
        raise RuntimeError("a process connected to the stranger's cluster")


def _take_gcs_port(runner: Runner) -> None:
    runner.start()
    manifest = json.loads((runner.reach_gate() / "manifest.json").read_text())
    host, _, port = manifest["nodes"][0]["env"]["RAY_ADDRESS"].partition(":")
    runner.enter_context(socket.create_server((host, int(port))))
    runner.open_gate()


ACCIDENTS = {
    **{
        f"{number.name}-to-{name}": Accident(
            partial(_signal_daemon, name, number),
            Expected(("failed",), ("process-died",), process=name.replace("_", "-")),
            ("startup", "load"),
        )
        for number, name in product((signal.SIGKILL, signal.SIGTERM), ("raylet", "gcs_server"))
    },
    "SIGKILL-to-command-of-ray": Accident(_kill_harness, INTERRUPTED, ("startup", "load")),
    "strangers-cluster": Accident(_beside_a_stranger, PASSES, ("once",)),
    "taken-gcs-port": Accident(_take_gcs_port, MACHINE, ("once",), fault="ray-gate"),
}


def trials(
    runtime: str, chance: random.Random, of_a_rank: Callable[[str, str, int], Expected]
) -> Iterator[Trial]:
    def trial(name: str, expected: Expected, parallel: dict[str, int], **more: Any) -> Trial:
        backend = "data-parallel-backend" if "dp" in parallel else "distributed-executor-backend"
        keys = {"nodes": 2, "args": {backend: "ray"}}
        timeouts = {} if expected is PASSES else {"shutdown": 6.0}
        if name.startswith("freeze"):
            timeouts |= {"startup": 8.0} if name.endswith("startup") else {"stall": 3.0}
        name = f"ray {name} {runtime}"
        return Trial(name, runtime, expected, parallel, timeouts=timeouts, keys=keys, **more)

    for number, parallel in enumerate(_LAYOUTS):
        yield trial(f"healthy{number}", PASSES, parallel)
    for kind, phase, rank in product(_OF_A_RANK, ("startup", "load"), range(2)):
        fault = f"{kind}:{rank}:{phase}"
        yield trial(fault, of_a_rank(kind, phase, rank), chance.choice(_LAYOUTS), faults=(fault,))
    for fault, expected in _OF_THE_CLUSTER.items():
        yield trial(fault, expected, chance.choice(_LAYOUTS), faults=(fault,))
    for name, accident in ACCIDENTS.items():
        for moment in accident.moments:
            gate = "" if moment == "once" else f"gate:{chance.randrange(2)}:{moment}"
            more = {"faults": (gate, accident.fault), "accident": name, "chance": chance.random()}
            yield trial(f"{name}:{moment}", accident.expected, chance.choice(_LAYOUTS), **more)
