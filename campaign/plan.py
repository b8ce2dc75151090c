"""The campaign's trials. The seed draws the topologies, the moments and the order."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from campaign import ray_trials, ssh_trials
from campaign.accidents import ACCIDENTS
from campaign.roles import with_roles
from campaign.trial import PASSES, Expected, Trial

_RUNTIMES = ("local", "docker")
_RANKS = range(4)
# The double's phases, and the verdict's name for each.
_PHASES = {
    "startup": "startup",
    "first-request": "serving",
    "load": "serving",
    "shutdown": "shutdown",
}
_TWO_RANKS = ({"dp": 2}, {"tp": 2}, {"pp": 2})
_FOUR_RANKS = ({"dp": 2, "tp": 2}, {"tp": 2, "pp": 2}, {"dp": 4}, {"tp": 4})
_KIND_OF = {
    "exception": "python-exception",
    "traceback": "python-exception",
    "warning-traceback": "python-exception",
    "illegal-access": "illegal-memory-access",
    "quiet-illegal-access": "illegal-memory-access",
    "segfault": "native-crash",
    "abort": "native-crash",
    "sigkill": "process-died",
    "exit-0": "process-died",
    "exit-1": "process-died",
    "freeze": "hang",
    "hang": "hang",
    "daemonise": "resource-leak",
    "disk-full": "disk-full",
}
_KIND_AT_THE_STOP = {"survivor": "resource-leak", "stubborn": "forced-kill"}
_OF_THE_SERVER = {
    **dict.fromkeys(
        ("short-output", "no-finish-reason", "stream-error", "cut-stream", "http-500"),
        ("request-failed", "serving"),
    ),
    "stalled-stream": ("hang", "serving"),
    "no-config": ("wrong-topology", "startup"),
    "deaf-server": ("hang", "shutdown"),
    "exit-code": ("process-died", "shutdown"),
}
_HARMLESS = ("", "echo-prompt", "odd-bytes", "slow-start", "slow-stream")
# Only the wait that a fault is meant to outlast is short.
_SHORT_WAIT = {
    "startup": {"startup": 8.0},
    "first-request": {"startup": 12.0},
    "load": {"stall": 3.0},
    "shutdown": {},
}


def trials(seed: int) -> list[Trial]:
    chance = random.Random(seed)
    planned = [
        trial
        for runtime, source in product(_RUNTIMES, (_of_ranks, _of_the_server, _of_the_world))
        for trial in source(runtime, chance)
    ]
    on_hosts = list(
        ssh_trials.trials((t for t in planned if t.runtime == "local"), random.Random(seed))
    )
    planned += list(with_roles(planned, random.Random(seed)))
    planned += [t for runtime in _RUNTIMES for t in ray_trials.trials(runtime, chance, _of_a_rank)]
    planned += on_hosts
    chance.shuffle(planned)
    return planned


def _trial(
    fault: str, runtime: str, expected: Expected, chance: random.Random, rank: int = 0
) -> Trial:
    return Trial(
        name=f"{fault or 'healthy'} {runtime}",
        runtime=runtime,
        expected=expected,
        parallel=chance.choice(_FOUR_RANKS if rank > 1 else _TWO_RANKS + _FOUR_RANKS[:1]),
        faults=(fault,),
        timeouts={} if expected is PASSES else {"shutdown": 4.0},
    )


def _of_ranks(runtime: str, chance: random.Random) -> Iterator[Trial]:
    for fault, phase, rank in product(_KIND_OF, _PHASES, _RANKS):
        expected = _of_a_rank(fault, phase, rank)
        trial = _trial(f"{fault}:{rank}:{phase}", runtime, expected, chance, rank)
        waits = _SHORT_WAIT[phase] if _KIND_OF[fault] == "hang" else {}
        is_split = "pp" not in trial.parallel and chance.random() < 0.2
        yield replace(trial, timeouts=trial.timeouts | waits, node_per_rank=is_split)
    for (fault, kind), rank in product(_KIND_AT_THE_STOP.items(), _RANKS):
        expected = Expected(("failed",), (kind,), (rank,), "shutdown")
        yield _trial(f"{fault}:{rank}", runtime, expected, chance, rank)
    for rank in _RANKS:
        expected = Expected(("failed",), ("resource-leak",), phase="shutdown")
        yield _trial(f"leak-shm:{rank}", runtime, expected, chance, rank)


def _of_a_rank(fault: str, phase: str, rank: int) -> Expected:
    kind, is_stopping = _KIND_OF[fault], phase == "shutdown"
    if fault == ("exit-0" if is_stopping else "warning-traceback"):
        return PASSES
    if fault == "daemonise":  # it shows at the end, and holds no rank
        return Expected(("failed",), (kind,), phase="shutdown")
    outcome = "error" if fault == "disk-full" else "failed"
    # At the stop, SIGKILL is taken for vLLM's own, and the engine kills a frozen rank.
    kinds = {"sigkill": ("forced-kill",), "freeze": (kind, "forced-kill")} if is_stopping else {}
    # The stacks need not single out a rank that hangs, but must never blame another.
    ranks = (rank, None) if fault == "hang" else (rank,)
    return Expected((outcome,), kinds.get(fault, (kind,)), ranks, _PHASES[phase])


def _of_the_server(runtime: str, chance: random.Random) -> Iterator[Trial]:
    for fault, (kind, phase) in _OF_THE_SERVER.items():
        trial = _trial(fault, runtime, Expected(("failed",), (kind,), phase=phase), chance)
        waits = _SHORT_WAIT["load"] if fault == "stalled-stream" else {}
        yield replace(trial, timeouts=trial.timeouts | waits)
    for fault in _HARMLESS:
        yield _trial(fault, runtime, PASSES, chance)
    for flood, phase in product(("flood", "endless-flood"), _PHASES):
        yield _trial(f"{flood}:0:{phase}", runtime, PASSES, chance)
        # One line of another rank's must not drown in it.
        hidden = _trial(
            f"{flood}:0:{phase} quiet-illegal-access:1:{phase}",
            runtime,
            _of_a_rank("quiet-illegal-access", phase, 1),
            chance,
        )
        yield replace(hidden, timeouts={})


def _of_the_world(runtime: str, chance: random.Random) -> Iterator[Trial]:
    for name, accident in ACCIDENTS.items():
        for moment in accident.moments if runtime in accident.runtimes else ():
            gate = f"gate:{chance.randrange(2)}:{moment}" if moment in _PHASES else ""
            yield Trial(
                name=f"{name}:{moment} {runtime}",
                runtime=runtime,
                expected=accident.expected,
                parallel=chance.choice(_TWO_RANKS),
                faults=(gate, accident.fault),
                accident=name,
                chance=chance.random(),
            )
