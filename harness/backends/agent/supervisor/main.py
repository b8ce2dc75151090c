"""The supervisor's loop. It speaks JSON lines with the harness on standard input and output.

Requests: spawn, signal, tunnel, ping, and the questions inspect, listening, signal-all, gpus, usage
and for evidence.
Messages: hello, spawned, ray-spawned, process, output, frozen, exit, empty, tunnel, answer,
failure, finished.
The bytes of an `output` follow its line as they are, since encoding them halves the speed.
The end of input, whatever its cause, kills the family. So does a ping that is not followed in time.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import select
import shutil
import signal
import subprocess
import time
from typing import Any

from . import nvidia, procfs, scratch
from .capture import OutputCapture
from .evidence import EvidenceCollector
from .family import Family, become_subreaper
from .loopback import is_listening
from .relay import Relay
from .shm import SharedMemory
from .usage import UsageMeter

_TICK = 0.1
_TICK_WHILE_STOPPING = 0.01
_KILL_PATIENCE = 30.0
_F_SETPIPE_SZ = 1031
# A message for each line of a flood would cost more than writing the line.
_GATHERING, _WORTH_A_MESSAGE = 0.001, 1 << 15


class Supervisor:
    """Starts a node's command, reports its output and processes, and ends all that it leaves."""

    def __init__(self) -> None:
        self._family = Family()
        self._capture = OutputCapture()
        self._shm = SharedMemory()
        self._relay = Relay()
        self._usage = UsageMeter()
        self._evidence = EvidenceCollector(self._family)
        self._signal: str | None = None
        self._scratch: str | None = None
        self._short: str | None = None
        self._private: dict[str, str] = {}
        self._server: subprocess.Popen[bytes] | None = None
        self._ray: subprocess.Popen[bytes] | None = None
        self._tick = _TICK
        self._gathers_until = 0.0
        self._is_dismissed = False
        self._is_empty = True
        self._is_heard = True

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._dismiss)
        signal.signal(signal.SIGALRM, self._give_harness_up)
        try:
            self._send({"kind": "hello"})
            self._serve()
        finally:
            self._clean_up()

    def _dismiss(self, number: int, _: object) -> None:
        self._is_dismissed, self._signal = True, signal.Signals(number).name

    def _give_harness_up(self, number: int, _: object) -> None:
        """Nobody reads either, so a write that is waiting has to be let go."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        self._dismiss(number, None)

    def _serve(self) -> None:
        pending = b""
        next_look = 0.0
        output = self._capture.reader.fileno()
        while not self._is_dismissed:
            poller = select.poll()
            for descriptor in (0, *self._family.pidfds):
                poller.register(descriptor, select.POLLIN)
            patience = _GATHERING
            if time.monotonic() >= self._gathers_until:
                poller.register(output, select.POLLIN)
                patience = self._tick
            self._relay.register(poller)
            ready = {descriptor for descriptor, _ in poller.poll(patience * 1000)}
            self._send(*self._relay.pump(ready))
            if ready.intersection(self._family.pidfds) or time.monotonic() >= next_look:
                self._look()
                next_look = time.monotonic() + self._tick
            self._forward_output()
            if 0 in ready:
                received = os.read(0, 1 << 16)
                if not received:
                    return
                *requests, pending = (pending + received).split(b"\n")
                for request in requests:
                    self._handle(json.loads(request))

    def _handle(self, request: dict[str, Any]) -> None:
        if request["kind"] == "spawn":
            try:
                self._spawn(request)
            except OSError as error:
                self._send({"kind": "failure", "message": f"cannot start vLLM: {error}"})
        elif request["kind"] == "signal":
            self._tick = _TICK_WHILE_STOPPING
            top = self._ray if request.get("to_ray") else self._server
            if pid := request.get("pid", top and top.pid):
                self._family.send_signal(pid, request["signal"], request.get("to_group", False))
        elif request["kind"] == "ping":
            signal.setitimer(signal.ITIMER_REAL, request["patience"])
        elif request["kind"] == "tunnel":
            self._send(*self._relay.handle(request))
        elif "question" in request:
            self._send({"kind": "answer", "question": request["question"], **self._answer(request)})

    def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        if request["kind"] == "listening":
            return {"is_listening": is_listening(request["port"])}
        if request["kind"] == "taken":
            return {"is_taken": self._is_taken(request["port"])}
        if request["kind"] == "signal-all":
            self._look()
            self._family.signal_all(request["signal"])
            return {}
        if request["kind"] == "gpus":
            return nvidia.report()
        if request["kind"] == "usage":
            return {"processes": self._usage.read(self._family.pids)}
        if request["kind"] != "inspect":
            return self._evidence.answer(request)
        self._look()
        pids = self._family.pids
        ports = procfs.listening_ports(pids)
        return {"pids": pids, "ports": ports, "shm": self._shm.leftovers(pids)}

    def _is_taken(self, port: int) -> bool:
        """Whether it is certain that only a stranger listens there."""
        before = {name for name, its_port in procfs.listeners().items() if its_port == port}
        self._look()
        pids = self._family.pids
        if port in procfs.listening_ports(pids) or not all(map(procfs.shows_its_files, pids)):
            return False
        return not before.isdisjoint(procfs.listeners())  # ours may have closed it just now

    def _spawn(self, request: dict[str, Any]) -> None:
        command, inherited, is_ray = request["command"], dict(os.environ), request.get("is_ray")
        self._scratch = self._scratch or self._make_private(request)
        if is_ray:
            self._short = scratch.create(is_short=True)
            command = [self._short if word == scratch.SHORT_FOLDER else word for word in command]
        if is_ray or self._ray:  # the shell's may name another cluster, its Redis or its token
            inherited = {name: inherited[name] for name in inherited if not name.startswith("RAY_")}
        # As if the environment were activated: vLLM calls tools such as ninja by name.
        path = os.pathsep.join([os.path.dirname(command[0]), *os.get_exec_path()])
        env = self._evidence.settle_in(self._scratch, request["env"])
        top = subprocess.Popen(
            command,
            env={**inherited, "PATH": path, **self._private, **env},
            cwd=request["folder"],
            stdin=subprocess.DEVNULL,
            stdout=self._capture.writer.fileno(),
            stderr=self._capture.writer.fileno(),
            start_new_session=True,
        )
        self._ray, self._server = (top, None) if is_ray else (self._ray, top)
        self._is_empty = False
        self._send({"kind": "ray-spawned" if is_ray else "spawned", "pid": top.pid})
        self._report_births()

    def _make_private(self, request: dict[str, Any]) -> str:
        """Makes the node's own folder, and in it what the private variables point to."""
        root = self._scratch = scratch.create()
        for name, folder in request["private_folders"].items():
            self._private[name] = os.path.join(root, folder)
            os.makedirs(self._private[name], exist_ok=True)
        for name, content in request["private_files"].items():
            with open(os.path.join(root, name), "w", encoding="utf-8") as file:
                file.write(content)
            if name.isidentifier():  # any other is found by its name
                self._private[name] = file.name
        return root

    def _report_births(self) -> None:
        births = self._family.births()
        for birth in births:
            if self._scratch:
                scratch.note_descendant(self._scratch, birth["pid"])
        self._send(*births)

    def _look(self) -> None:
        self._report_births()
        deaths = self._family.deaths()
        # A process's last words go before its exit.
        self._forward_output()
        self._send(*deaths)
        self._evidence.cpu_waits.look(self._family.pids)
        self._shm.attribute(self._family.pids)
        if not (self._is_empty or self._family.pids or self._family.has_children):
            self._is_empty = True
            self._send({"kind": "empty"})

    def _forward_output(self) -> None:
        chunks = self._capture.read()
        if not chunks:
            return
        pids, sizes = [pid for pid, _ in chunks], [len(data) for _, data in chunks]
        if any(pid and not self._family.has_seen(pid) for pid in set(pids)):
            self._report_births()
        head = json.dumps({"kind": "output", "pids": pids, "sizes": sizes}).encode()
        # Slurm holds back what has no line end.
        self._write(b"".join([head, b"\n", *(data for _, data in chunks), b"\n"]))
        if sum(sizes) < _WORTH_A_MESSAGE:
            self._gathers_until = time.monotonic() + _GATHERING

    def _clean_up(self) -> None:
        deadline = time.monotonic() + _KILL_PATIENCE
        self._evidence.glances.end()
        self._evidence.peeks.end()
        self._look()
        while not self._is_empty and time.monotonic() < deadline:
            self._family.kill()
            time.sleep(_TICK_WHILE_STOPPING)
            self._look()
        self._shm.remove_ours()
        for folder in filter(None, (self._scratch, self._short)):
            shutil.rmtree(folder, ignore_errors=True)
        self._send({"kind": "finished", "unkillable": self._family.pids, "signal": self._signal})

    def _send(self, *messages: dict[str, Any]) -> None:
        self._write("".join(json.dumps(message) + "\n" for message in messages).encode())

    def _write(self, data: bytes) -> None:
        try:
            while data and self._is_heard:
                data = data[os.write(1, data) :]
        except OSError:
            self._is_heard, self._is_dismissed = False, True


def main() -> None:
    become_subreaper()
    with contextlib.suppress(OSError):  # room for the moments in which the harness is busy
        fcntl.fcntl(1, _F_SETPIPE_SZ, 1 << 20)
    Supervisor().run()
