"""Exclusive leases on GPUs or cores and on ports, for every harness on the host."""

import fcntl
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil
from pydantic import BaseModel, ValidationError

from harness.backends.agent.supervisor import scratch
from harness.backends.host.ports import block_from, free_block
from harness.core.debug import debug
from harness.core.errors import MachineError
from harness.core.gpus import is_busy, leaked_gpu_memory
from harness.core.text import counted, progress
from harness.core.waiting import Wait

_OF_A_COMMAND = "command-"  # how the file of a claim for a user's command begins


class Claim(BaseModel):
    """One case's request for devices, and once it is granted, what the case holds.

    Other users and other versions of the harness read it, so its fields stay as they are.
    """

    format: int = 1
    who: str
    choices: list[str]  # the UUIDs of GPUs, or names of cores
    count: int
    memory: int = 0  # of the host, for a case on the CPU
    is_alone: bool = False
    since: float = 0.0
    seen: float = 0.0  # when a waiter last looked
    is_blocked: bool = False  # by processes that hold no lease
    held: list[str] = []
    port: int | None = None  # the first of its blocks
    port_blocks: int = 1
    baseline: dict[str, int] = {}  # of each GPU's memory, when it was granted
    had_neighbours: bool = False
    free_from: float | None = None  # set once its owner has let go or died


class Registry:
    """The host's record of who holds and who waits: one file each, locked by its live owner."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        self._folder = folder
        self._name = f"{prefix}{secrets.token_hex(8)}.json"
        self._descriptor: int | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            with suppress(FileExistsError):
                self._folder.mkdir(parents=True)
                self._folder.chmod(0o777)
            mutex = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(mutex, fcntl.LOCK_EX)
                yield
            finally:
                os.close(mutex)
        except OSError as error:
            raise MachineError(
                f"cannot keep leases in {self._folder}: {error.strerror}. Every user of this host "
                "needs to write there; VLLM_HARNESS_LEASES names another folder"
            ) from error

    def publish(self, claim: Claim) -> None:
        if self._descriptor is None:
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
            self._descriptor = os.open(self._folder / self._name, flags)
            os.fchmod(self._descriptor, 0o666)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        _write(self._descriptor, claim)

    def own(self) -> Claim | None:
        return None if self._descriptor is None else _read(self._descriptor)

    def withdraw(self, leaving: Claim | None) -> None:
        """Gives up our claim. `leaving` stays on record, for the next owner of its GPUs."""
        if self._descriptor is not None:
            try:
                self.publish(leaving) if leaving else self.remove(self._name)
            finally:
                os.close(self._descriptor)
                self._descriptor = None

    def others(self, grace: float) -> dict[str, Claim]:
        """Returns the others' claims. A dead holder's devices are free `grace` seconds later."""
        claims = {}
        for name in set(os.listdir(self._folder)) - {self._name}:
            with self._opened(name) as descriptor:
                if descriptor is None:
                    continue
                claim, is_alive = _read(descriptor), _is_locked(descriptor)
                if not is_alive and not (claim and claim.held):
                    self.remove(name)
                elif claim:
                    if not is_alive and claim.free_from is None:
                        claim.free_from = time.time() + grace
                        _write(descriptor, claim)
                    claims[name] = claim
        return claims

    def amend(self, name: str, claim: Claim) -> None:
        with self._opened(name) as descriptor:
            if descriptor is not None:
                _write(descriptor, claim)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError, PermissionError):  # in a sticky folder it may have to stay
            os.unlink(self._folder / name)

    @contextmanager
    def _opened(self, name: str) -> Iterator[int | None]:
        file = self._folder / name
        # Anyone can write to this folder, so nothing but a plain file of its own is touched.
        if file.suffix != ".json" or file.is_symlink() or not file.is_file():
            yield None
            return
        descriptor = os.open(file, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def _is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _read(descriptor: int) -> Claim | None:
    try:
        return Claim.model_validate_json(os.pread(descriptor, 1 << 20, 0))
    except ValidationError:
        return None


def _write(descriptor: int, claim: Claim) -> None:
    # In one write and never shorter than before, so that a kill cannot leave half of it.
    os.pwrite(descriptor, claim.model_dump_json().encode().ljust(os.fstat(descriptor).st_size), 0)


class Memory(NamedTuple):
    """The used and total bytes of one GPU, and its name for messages."""

    used: int
    total: int
    label: str


Usage = Mapping[str, Memory]  # by UUID

_POLL = 0.03
_GRACE = 2.0  # for a dead holder's supervisors to kill what has not yet taken memory
_PATIENCE = 60.0  # with memory that no lease accounts for
_ASLEEP = 10.0  # a waiter that was suspended keeps nobody else waiting
_USAGE_AGE = 1.0


class Lease:
    """A context manager that waits for a claim's devices and holds them.

    It is first come, first served, so that small cases never starve a large one.

    A lease `for_command` is held for a user's command, which this process starts. A harness within
    that command shares the devices out among its own cases.
    """

    def __init__(
        self,
        folder: Path,
        claim: Claim,
        read_usage: Callable[[], Usage],
        host_memory: int,
        for_command: bool = False,
    ) -> None:
        self.claim, self._is_for_command = claim, for_command
        self._registry = Registry(folder, _command_prefix(os.getpid()) if for_command else "")
        self._read_usage, self._memory = read_usage, host_memory
        self._usage: Usage = {}
        self._usage_read: tuple[float, frozenset[str]] = (0.0, frozenset())
        self._blocked_since: float | None = None

    def __enter__(self) -> Self:
        self.claim.since, is_told = time.time(), False
        try:
            with Wait(is_announced=True) as wait:
                while True:
                    with self._registry.locked():
                        obstacle = self._try()
                        self._registry.publish(self.claim)
                    if obstacle is None:
                        held = f"{', '.join(self.claim.held)} and the ports from {self.claim.port}"
                        debug(f"{self.claim.who} has a lease on {held}")
                        return self
                    if not is_told and time.time() > self.claim.since + 1:
                        progress(f"{self.claim.who} {obstacle}")
                        is_told = True
                    what, _, why = obstacle.removeprefix("is ").partition(", ")
                    wait.update(what, why)
                    time.sleep(_POLL)
        except BaseException:
            self._registry.withdraw(None)
            raise

    def __exit__(self, *_: object) -> None:
        debug(f"{self.claim.who} gives up its lease")
        self.claim.free_from = time.time()
        with self._registry.locked():
            self._registry.withdraw(self.claim if self.claim.baseline else None)

    @property
    def had_neighbours(self) -> bool:
        with self._registry.locked():
            return (self._registry.own() or self.claim).had_neighbours

    def _try(self) -> str | None:
        """Takes the lease, or says what stands in its way."""
        claim, now = self.claim, time.time()
        claim.seen = now
        others = self._competitors(self._registry.others(_GRACE))
        self._refresh_usage(now, frozenset(n for n, c in others.items() if c.free_from or c.held))
        holders = {n: c for n, c in others.items() if c.held and not self._has_gone(n, c, now)}
        leased = {name for holder in holders.values() for name in holder.held}
        busy = [
            name
            for name, (used, total, _) in self._usage.items()
            # What holds the memory may be the very server that a command talks to.
            if name not in leased and is_busy(used, total) and not self._is_for_command
        ]
        claim.is_blocked = len(claim.choices) - len(busy) < claim.count
        self._blocked_since = (self._blocked_since or now) if claim.is_blocked else None
        if self._blocked_since:
            in_use = ", ".join(
                f"{m.used >> 20} MiB of {m.label}" for m in map(self._usage.__getitem__, busy)
            )
            gpus = counted(claim.count, "idle GPU")
            if now > self._blocked_since + _PATIENCE:
                raise MachineError(f"needs {gpus}, but other processes hold {in_use}")
            return f"is waiting for {gpus}, since other processes hold {in_use}"

        ahead = sorted(
            (c for c in others.values() if not (c.held or c.is_blocked) and c.since < claim.since),
            key=lambda waiter: waiter.since,
        )
        ahead = [waiter for waiter in ahead if now < waiter.seen + _ASLEEP]
        taken = leased | set(busy)
        for waiter in ahead:
            taken |= set(_first_free(waiter, taken))
        chosen, competing = _first_free(claim, taken), [*holders.values(), *ahead]
        is_alone = any(c.is_alone for c in (claim, *competing))
        is_full = claim.memory and sum(c.memory for c in (claim, *competing)) > self._memory
        if len(chosen) < claim.count:
            choices = set(claim.choices)
            return _waiting_for(
                counted(claim.count, "GPU" if self._usage else "core"),
                [holder for holder in holders.values() if choices & set(holder.held)],
                [waiter for waiter in ahead if choices & set(waiter.choices)],
            )
        if competing and is_alone:
            what = "the whole host" if claim.is_alone else "the host"
            return _waiting_for(what, [*holders.values()], ahead)
        if competing and is_full:
            memory = f"{claim.memory / (1 << 30):.1f} GiB of host memory"
            return _waiting_for(memory, [*holders.values()], ahead)
        self._grant(chosen, holders)
        return None

    def _competitors(self, others: dict[str, Claim]) -> dict[str, Claim]:
        """Within a command, leaves out its lease and the claims that may be waiting for its end."""
        commands = [name for name in others if name.startswith(_OF_A_COMMAND)]
        # By ancestry, since tox or sudo would drop a variable.
        ancestors = psutil.Process().parents() if commands else []
        prefixes = tuple(_command_prefix(process.pid) for process in ancestors)
        if not (around := [name for name in commands if name.startswith(prefixes)]):
            return others
        # Two commands whose cases each want the host alone would wait for each other.
        return {
            name: other
            for name, other in others.items()
            if other.held and name not in around
            if name not in commands or set(other.held) & set(self.claim.choices)
        }

    def _grant(self, chosen: list[str], holders: dict[str, Claim]) -> None:
        claim = self.claim
        leased = {p for h in holders.values() if h.port for p in block_from(h.port, h.port_blocks)}
        claim.port = free_block(leased, claim.port_blocks)
        claim.held = chosen
        claim.baseline = {name: self._usage[name].used for name in chosen if name in self._usage}
        for name, holder in holders.items():
            if holder.free_from is None:
                claim.had_neighbours = holder.had_neighbours = True
                self._registry.amend(name, holder)

    def _has_gone(self, name: str, holder: Claim, now: float) -> bool:
        """Returns whether a holder has let go, and the GPUs that we see have their memory back."""
        if holder.free_from is None or now < holder.free_from:
            return False
        seen = {gpu: used for gpu, used in holder.baseline.items() if gpu in self._usage}
        is_back = not leaked_gpu_memory(seen, {gpu: self._usage[gpu].used for gpu in seen})
        is_old = now > holder.free_from + _PATIENCE
        if is_old or (is_back and seen == holder.baseline):
            self._registry.remove(name)
        return is_old or is_back

    def _refresh_usage(self, now: float, claims: frozenset[str]) -> None:
        """Reads the GPUs' memory only now and then, since NVML is slow and we hold the lock."""
        read_at, then = self._usage_read
        if claims != then or now > read_at + _USAGE_AGE:
            self._usage, self._usage_read = self._read_usage(), (now, claims)


def idle_gpus(folder: Path, usage: Usage) -> list[str]:
    """Returns the GPUs that nobody holds, waits for, or uses without a lease."""
    with (registry := Registry(folder)).locked():
        claims = [claim for claim in registry.others(_GRACE).values() if claim.free_from is None]
    taken = {name for claim in claims for name in claim.held}
    taken |= {name for name, (used, total, _) in usage.items() if is_busy(used, total)}
    for waiter in (claim for claim in claims if not claim.held):
        taken |= set(_first_free(waiter, taken))
    return [name for name in usage if name not in taken]


def _command_prefix(pid: int) -> str:
    return f"{_OF_A_COMMAND}{pid}-{scratch.start_of(pid)}-"


def _first_free(claim: Claim, taken: set[str]) -> list[str]:
    return [name for name in claim.choices if name not in taken][: claim.count]


def _waiting_for(what: str, holders: list[Claim], ahead: list[Claim]) -> str:
    words = f"is waiting for {what}"
    if holders:
        words += f", held by {_names(holders)}"
    if ahead:
        words += f", behind {_names(ahead)} in the queue"
    return words


def _names(claims: Iterable[Claim]) -> str:
    names = list(dict.fromkeys(claim.who for claim in claims))
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
