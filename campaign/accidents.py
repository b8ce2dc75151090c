"""Faults of the harness's own world. Each starts the harness, and then does something to it."""

import json
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path
from typing import Any

import psutil

from campaign import downloads
from campaign.engine import Engine, unmount_below
from campaign.runner import Runner
from campaign.trial import INTERRUPTED, MACHINE, PASSES, Expected

_PHASES = ("startup", "load", "shutdown")
_SLEEPING_CLIENT = "import os, time; os.fork() or os.setsid(); print('up'); time.sleep(600)"


@dataclass(frozen=True)
class Accident:
    happen: Callable[[Runner], None]
    expected: Expected
    moments: tuple[str, ...] = _PHASES
    runtimes: tuple[str, ...] = ("local", "docker")
    fault: str = ""  # of the double, which is healthy otherwise


def _signal_harness(number: int, front: str, cases: int, runner: Runner) -> None:
    runner.start(front, cases)
    runner.reach_gate()
    _send(number, runner)


def _send(number: int, runner: Runner) -> None:
    runner.was_signalled, runner.was_killed = True, number == signal.SIGKILL
    runner.harness.send_signal(number)


def _signal_at_random(number: int, runner: Runner) -> None:
    """Between the run's first file and its end, so also within any of its short steps."""
    runner.start()
    runner.wait_for(lambda: any(runner.results.glob("*/index.json")))
    time.sleep(runner.trial.chance * (4 if runner.engine else 2))
    _send(number, runner)


def _kill_between_cases(runner: Runner) -> None:
    """One case has passed, so all that the run has written is green."""
    runner.start(cases=2)
    runner.wait_for(lambda: any(runner.results.glob("*/.running/attempt-*")))
    runner.wait_for(lambda: "passed" in next(runner.results.glob("*/junit.xml")).read_text())
    _send(signal.SIGKILL, runner)


def _kill_beside_a_client(runner: Runner) -> None:
    runner.keys["load"] = {
        "pattern": "command",
        "command": [sys.executable, "-c", _SLEEPING_CLIENT],
    }
    runner.start()
    runner.wait_for(lambda: any(f.read_text() for f in runner.results.glob("*/*/load0.log")))
    _send(signal.SIGKILL, runner)


def _kill_worker(front: str, runner: Runner) -> None:
    """The process that runs the case, and not the one that was started."""
    runner.start(front, cases=1 if front == "pytest" else 2)
    recording = runner.reach_gate()
    leases = Path(runner.env["VLLM_HARNESS_LEASES"]).glob("*.json")
    held = {str(file) for file in leases if '"held":["' in file.read_text()}
    children = psutil.Process(runner.harness.pid).children()
    next(c for c in children if held & {file.path for file in c.open_files()}).kill()
    runner.wait_for(lambda: '"interrupted"' in (recording / "events.jsonl").read_text())
    runner.open_gate()


def _supervisor(runner: Runner) -> psutil.Process:
    """That of the server which stands at the gate."""
    (found,) = (
        child
        for child in psutil.Process(runner.harness.pid).children()
        if any("gate" in top.environ().get("DOUBLE_FAULTS", "") for top in child.children())
    )
    return found


def _container(runner: Runner) -> dict[str, Any]:
    role = runner.trial.roles.role if runner.trial.roles else ""
    return next(one for one in runner.containers() if role in json.dumps(one["Labels"]))


def _kill_supervisor(runner: Runner) -> None:
    runner.start()
    runner.reach_gate()
    runner.engine.remove(_container(runner)) if runner.engine else _supervisor(runner).kill()


def _kill_harness_and_supervisor(runner: Runner) -> None:
    """Nobody is left to end the server but `clean`."""
    runner.start()
    runner.reach_gate()
    supervisor = _supervisor(runner)
    supervisor.suspend()
    _send(signal.SIGKILL, runner)
    supervisor.kill()
    runner.harness.wait()
    runner.clean()


def _clean_meanwhile(runner: Runner) -> None:
    runner.start()
    runner.reach_gate()
    if runner.id in (removed := runner.clean()):
        raise RuntimeError(f"clean removed what a live run owns: {removed}")
    runner.open_gate()


def _restart_engine(number: int, keeps_containers: bool, runner: Runner) -> None:
    engine = runner.engine = Engine(runner.folder / "e", keeps_containers)
    runner.callback(engine.close)
    engine.start()
    runner.start(cases=2)
    recording = runner.reach_gate()
    engine.stop(number)
    time.sleep(3 * runner.trial.chance)
    engine.start()
    runner.wait_for(lambda: '"closed"' in (recording / "events.jsonl").read_text())
    runner.open_gate()


def _fill_disk(seconds: float | None, runner: Runner) -> None:
    """That of the results, the leases and the temporary files. None keeps it full."""
    disk = runner.folder / "disk"
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "campaign", disk], check=True)
    runner.callback(unmount_below, disk)
    runner.keys["load"] = {"requests": 64, "prompt_tokens": 16, "output_tokens": 4}
    runner.start()
    runner.reach_gate()
    with suppress(OSError), (disk / "ballast").open("wb", buffering=0) as ballast:
        while ballast.write(bytes(1 << 16)):
            pass
    runner.open_gate()
    if seconds:
        time.sleep(seconds * runner.trial.chance)
        (disk / "ballast").unlink()


def _port(runner: Runner) -> int:
    return runner.wait_for(partial(runner.port, runner.reach_gate()))


def _take_port(runner: Runner) -> None:
    runner.keys["timeouts"] = {"startup": "15m"}  # so the trial fails if that is waited out
    runner.start()
    runner.enter_context(socket.create_server(("127.0.0.1", _port(runner))))
    runner.open_gate()


class _StaleServer(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self._answer(200, {"data": [{"id": "yesterday"}]})

    def do_POST(self) -> None:
        self._answer(404, {"error": {"message": "The model does not exist."}})

    def _answer(self, status: int, body: object) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_: object) -> None:
        pass


class _SharingServer(ThreadingHTTPServer):
    allow_reuse_port = True  # as vLLM, so that both get some of the port's connections


def _serve_stale(runner: Runner) -> None:
    runner.start()
    server = _SharingServer(("127.0.0.1", _port(runner)), _StaleServer)
    threading.Thread(target=runner.enter_context(server).serve_forever, daemon=True).start()
    runner.callback(server.shutdown)
    runner.open_gate()


def _draws(count: int) -> tuple[str, ...]:
    return tuple(f"draw{number}" for number in range(count))


_KILL, _TERM, _ONCE = signal.SIGKILL, signal.SIGTERM, ("once",)
_DOCKER, _LOCAL = ("docker",), ("local",)
# The accident may miss a run that is fast enough.
_INTERRUPTED_OR_PASSES = Expected(("error", "passed"), ("interrupted",))
ACCIDENTS = {
    **{
        f"{number.name}-to-{name}": Accident(
            partial(_signal_harness, number, front, cases), INTERRUPTED
        )
        for number, name, front, cases in (
            (_KILL, "command", "command", 1),
            (_KILL, "pool", "command", 2),
            (_KILL, "pytest", "pytest", 1),
            (_TERM, "command", "command", 1),
            (_TERM, "pytest", "pytest", 1),
            (signal.SIGINT, "pool", "command", 2),
            (signal.SIGHUP, "command", "command", 1),
        )
    },
    **{
        f"{number.name}-at-random": Accident(
            partial(_signal_at_random, number), _INTERRUPTED_OR_PASSES, _draws(8)
        )
        for number in (_KILL, _TERM)
    },
    "SIGKILL-between-cases": Accident(_kill_between_cases, INTERRUPTED, _ONCE),
    "SIGKILL-beside-a-client": Accident(_kill_beside_a_client, INTERRUPTED, _ONCE),
    "SIGKILL-to-xdist-worker": Accident(partial(_kill_worker, "pytest"), INTERRUPTED),
    "SIGKILL-to-pool-worker": Accident(partial(_kill_worker, "command"), INTERRUPTED),
    "SIGKILL-to-supervisor": Accident(_kill_supervisor, MACHINE),
    "SIGKILL-to-both": Accident(_kill_harness_and_supervisor, INTERRUPTED, runtimes=_LOCAL),
    "clean-meanwhile": Accident(_clean_meanwhile, PASSES),
    **{
        f"{number.name}-to-engine{'-with-live-restore' * keeps}": Accident(
            partial(_restart_engine, number, keeps), MACHINE, runtimes=_DOCKER
        )
        for number, keeps in product((_TERM, _KILL), (False, True))
    },
    # A run may get by on what its files' last pages hold, but must not lose a line unnoticed.
    **{
        f"full-disk{'-for-a-moment' * bool(seconds)}{'-and-a-fault' * bool(fault)}": Accident(
            partial(_fill_disk, seconds),
            Expected(("error", "failed" if fault else "passed")),
            fault=fault,
        )
        for seconds, fault in product((None, 1.0), ("", "quiet-illegal-access:1:shutdown"))
    },
    "taken-port": Accident(_take_port, MACHINE, ("startup",)),
    "stale-server": Accident(_serve_stale, MACHINE),
    "cut-wheel": Accident(downloads.cut_wheel, MACHINE, _ONCE, _LOCAL),
    "cut-model": Accident(downloads.cut_model, MACHINE, _ONCE),
    "cut-image": Accident(downloads.cut_image, MACHINE, _ONCE, _DOCKER),
    "SIGKILL-in-a-download": Accident(downloads.kill_in_a_wheel, INTERRUPTED, _ONCE, _LOCAL),
}
