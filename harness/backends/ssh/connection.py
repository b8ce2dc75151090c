"""One SSH connection to the harness's copy on a host, and the calls that it takes."""

import base64
import random
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock
from pydantic import TypeAdapter

from harness.backends import sending
from harness.backends.base import Evicted
from harness.backends.ssh import install, link
from harness.core import cache, downloads, errors
from harness.core.debug import debug_command
from harness.core.errors import MachineError
from harness.core.lifetime import end_with_parent
from harness.core.plan import NodeNeeds
from harness.core.recording.secrets import Masker, secrets_in
from harness.core.target import Target
from harness.core.text import progress
from harness.core.waiting import Wait
from harness.scenario.settings import Settings

NEEDS = TypeAdapter(NodeNeeds)
TARGET = TypeAdapter(Target)
LOST = 255  # ssh's exit code for its own errors
LOGIN_PATIENCE = 120.0

# These come first, since ssh takes the first value that it is given.
_OPTIONS = {
    "StrictHostKeyChecking": "yes",
    "BatchMode": "yes",
    "ControlMaster": "no",  # it uses the user's, but others must not depend on one that we end
    "ClearAllForwardings": "yes",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "RemoteCommand": "none",
    "ConnectTimeout": "20",
    "ServerAliveCountMax": "6",
}
_TRIES = 4
_TOO_MANY_AT_ONCE = re.compile(r"kex_exchange_identification")  # sshd's MaxStartups
_ADVICE = {
    "IDENTIFICATION HAS CHANGED": "its host key is not the one that known_hosts has",
    "Host key verification failed": "its host key is unknown; check it once with `ssh {host}`",
    "Permission denied (": "it takes none of your keys, and the harness cannot type a password",
}
_EXIT_PATIENCE = 5.0
_said: set[str] = set()


class NotInstalled(Exception):
    """The host answers, but has no copy of this harness yet."""


def ssh_command(settings: Settings, host: str) -> list[str]:
    options = _OPTIONS | {"ServerAliveInterval": str(max(1, round(link.SILENCE / 6)))}
    own = (word for name, value in options.items() for word in ("-o", f"{name}={value}"))
    return ["ssh", "-T", *own, *settings.ssh_options, "--", host, "sh"]


def last_words(errors: str, settings: Settings) -> str:
    return " ".join(_masked(errors, settings).strip().splitlines()[-6:])[-800:]


def _masked(text: str, settings: Settings) -> str:
    return Masker(secrets_in(settings.ssh_env)).text(text)


class Connection:
    """Calls the functions of run/ssh_host.py. What they hold lasts until this is closed."""

    def __init__(self, settings: Settings, host: str, client: "_Client") -> None:
        self.settings, self.host, self._client = settings, host, client
        self._link = link.Link(client.reading, client.writing, link.SILENCE, client.process.kill)
        self._targets: dict[str, Target] = {}

    def call(self, function: str, **arguments: Any) -> Any:
        """Raises the function's own error, or Evicted if the connection is lost."""
        self._link.send({"call": function, **arguments})
        while message := self._link.receive():
            if "progress" in message:
                self._say(message["progress"].strip())
            elif "missing" in message:
                expected = TARGET.validate_python(message["expected"])
                what = message["missing"] and f"on {self.host}, {message['missing']}"
                raise downloads.NotInstalled(what, expected)
            elif "error" in message:
                known = vars(errors).get(message["kind"])
                kind = known if isinstance(known, type) else MachineError
                raise kind(f"on {self.host}: {_masked(message['error'], self.settings)}")
            else:
                return message["result"]
        silence = f"it was silent for {link.SILENCE:.0f} s"
        cause = silence if self._link.fell_silent else self._client.said()
        raise Evicted(f"the SSH connection to {self.host} was lost: {cause or 'it was closed'}")

    def target(self, recipe: str) -> Target:
        """Has the host install or pull a vLLM, and keep it for as long as the connection lasts."""
        if recipe not in self._targets:
            found = self.call("resolve", recipe=recipe, is_dry_run=downloads.is_dry_run())
            self._targets[recipe] = TARGET.validate_python(found)
        return self._targets[recipe]

    def deliver(self, needs: NodeNeeds) -> dict[str, Any]:
        """Gets a node's vLLM and files to the host, and returns the needs as it takes them."""
        assert needs.recipe
        target = self.target(needs.recipe)
        image, asked = target.image_id, NEEDS.dump_python(needs, mode="json")
        for path in sorted({*needs.read_only, *needs.placed.values()} - {*target.mounts}):
            if path not in needs.sent and (marks := sending.marks(Path(path))):
                self._say(f"Warning: {path} is over {sending.LIMIT}, so the host's own is used")
                self.call("compare", path=path, marks=marks)
        for place in self.call("lacking", places=list(needs.sent)):
            packed = sending.archive({"sent": needs.sent[place]})
            self.call("unpack", place=place, archive=base64.b64encode(packed).decode())
        completed: dict[str, Any] = self.call("complete", needs=asked | {"image": image})
        return completed

    def run_python(self, needs: NodeNeeds, script: str) -> str:
        return str(self.call("run_python", needs=self.deliver(needs), script=script))

    def close(self) -> None:
        """The copy takes the end of its input for the harness's death, and so ends all it does."""
        self._client.process.kill()
        self._link.join()

    def _say(self, text: str) -> None:
        text = f"  {self.host}: {_masked(text, self.settings)}"
        if text not in _said:  # each connection finds its vLLM anew
            progress(text)
        _said.add(text)


class _Client:
    """An ssh process whose shell has been given a script."""

    def __init__(self, settings: Settings, host: str, script: bytes, stack: ExitStack) -> None:
        self._settings = settings
        self._errors: IO[bytes] = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        debug_command(command := ssh_command(settings, host))
        try:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                bufsize=0,
                start_new_session=True,  # out of reach of Ctrl-C, which is the harness's to handle
                preexec_fn=end_with_parent,  # a signal can come before anything knows of it
            )
        except FileNotFoundError:
            raise MachineError("there is no `ssh` here; install OpenSSH's client") from None
        stack.enter_context(self.process)
        stack.callback(self.process.kill)
        assert self.process.stdin and self.process.stdout
        self.input, self.output = self.process.stdin, self.process.stdout
        self.reading, self.writing = self.output.fileno(), self.input.fileno()
        with suppress(OSError):
            self.input.write(script)

    def first_of(self, *marks: bytes) -> tuple[bytes | None, str]:
        """Returns the mark that comes first, and the rest of its line. A login may print before."""
        # sshd goes on answering while a login hangs, as it does on a lost home folder.
        (timer := threading.Timer(LOGIN_PATIENCE, self.process.kill)).start()
        try:
            for line in self.output:
                for mark in marks:
                    if mark in line:
                        return mark, line.partition(mark)[2].decode(errors="replace")
        finally:
            timer.cancel()
        return None, ""

    def said(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_PATIENCE)
        self._errors.seek(0)
        return last_words(self._errors.read().decode(errors="replace"), self._settings)


@contextmanager
def connected(settings: Settings, host: str, may_install: bool = True) -> Iterator[Connection]:
    """Starts the harness's copy on a host, after putting it there if need be."""
    with ExitStack() as stack:
        client, absent = _start(settings, host, stack)
        if absent is not None:
            if downloads.is_dry_run() or not may_install:
                raise NotInstalled
            lock = cache.entry_path("ssh", f"{cache.digest(host)}.lock")
            lock.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(lock):
                client, absent = _start(settings, host, stack)  # another may just have done it
                if absent is not None:
                    _install(settings, host, absent)
                    client, absent = _start(settings, host, stack)
            if absent is not None:
                raise MachineError(f"on {host}: the harness's copy is gone after its installation")
        connection = Connection(settings, host, client)
        stack.callback(connection.close)
        yield connection


def _start(settings: Settings, host: str, stack: ExitStack) -> tuple[_Client, str | None]:
    """Returns the client and, if the host has no copy, what it said about that."""
    env = {**settings.ssh_env, "VLLM_HARNESS_SILENCE": str(link.SILENCE)}
    for attempt in range(1, _TRIES + 1):
        client = _Client(settings, host, install.start_script(env, "harness.run.ssh_host"), stack)
        with Wait(f"connecting to {host}"):
            mark, rest = client.first_of(link.HELLO, install.ABSENT)
        if mark:
            return client, rest if mark == install.ABSENT else None
        if not _TOO_MANY_AT_ONCE.search(said := client.said()):
            break
        time.sleep(random.random() * attempt)
    advice = next((text for words, text in _ADVICE.items() if words in said), "")
    cause = (
        f"{advice.format(host=host)} ({said})"
        if advice
        else said or "its login hangs, or starts no shell"
    )
    raise MachineError(f"cannot use {host} through SSH: {cause}")


def _install(settings: Settings, host: str, answer: str) -> None:
    progress(f"Installing the harness on {host}")
    with ExitStack() as stack, Wait(f"installing the harness on {host}", is_announced=True):
        client = _Client(settings, host, install.install_script(settings.ssh_env), stack)
        if client.first_of(install.UNPACKING)[0]:
            client.process.communicate(install.archive(answer))
        if client.process.wait() != 0:
            fix = "ssh-env can name a package index as UV_DEFAULT_INDEX"
            raise MachineError(f"cannot install the harness on {host}: {client.said()}; {fix}")
