"""The trials with prefill and decode: each fault and accident once in each role.

The seed draws the rest, also whether the requests pass through a router.
"""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from campaign.trial import PASSES, Expected, Roles, Trial

_ROLES = ("prefill", "decode")
_BEFORE_ANY_SERVER = ("cut-wheel", "cut-model", "cut-image", "SIGKILL-in-a-download")
# A prefiller sends no stream, and nobody reads its one token.
_OF_A_STREAM = ("short-output", "no-finish-reason", "stream-error", "cut-stream", "stalled-stream")
# The role that has it, and the kind of failure.
_OF_THE_CONNECTOR = {
    "recomputes": ("decode", "kv-transfer"),
    "recomputes-short": ("decode", "kv-transfer"),
    "counts-failed-transfers": ("decode", "kv-transfer"),
    "reword:by_source": ("decode", "kv-transfer"),
    "misses-notifications": ("prefill", "kv-transfer"),
    "misses-notifications never-frees": ("prefill", "resource-leak"),
}
# The survivor, and the kind of failure.
_AFTER_A_KILL = {
    "never-frees": ("prefill", "resource-leak"),
    "dies-with-peer": ("decode", "python-exception"),
    "waits-for-blocks": ("decode", "hang"),
    "leaves-with-peer": ("decode", None),
}
# For three servers to start, and not for one.
_STARTUP = 20.0


def with_roles(plain: list[Trial], chance: random.Random) -> Iterator[Trial]:
    """Moves one of the trials of each fault and accident into each role, and adds their own."""
    alike: dict[str, list[Trial]] = {}
    for trial in plain:
        sort = trial.accident or " ".join(f.partition(":")[0] for f in trial.faults[0].split())
        if sort not in _BEFORE_ANY_SERVER:
            alike.setdefault(sort, []).append(trial)
    for (sort, trials), role in product(alike.items(), _ROLES):
        if role == "decode" or sort not in _OF_A_STREAM:
            yield _moved(chance.choice(trials), role, chance)
    for has_router in (False, True):
        yield from _of_the_connector(has_router, chance)


def _moved(trial: Trial, role: str, chance: random.Random) -> Trial:
    expected = trial.expected
    # Which server a router has asked is not known.
    is_of_a_request = "request-failed" in expected.kinds or "stalled-stream" in trial.faults
    has_router = not is_of_a_request and chance.random() < 0.5
    # The double knows its replica by its port, which a headless node lacks.
    replica = 0 if trial.accident or trial.node_per_rank else chance.randrange(2)
    if not trial.accident and expected is not PASSES:
        # The stacks need not single out a server that hangs, but must never blame another.
        may_be_unknown = None in expected.ranks or "stalled-stream" in trial.faults
        servers = ((role, replica), *([(None, None)] if may_be_unknown else []))
        expected = replace(expected, servers=servers)
    timeouts = trial.timeouts | ({"startup": _STARTUP} if "startup" in trial.timeouts else {})
    return _placed(replace(trial, expected=expected, timeouts=timeouts), role, replica, has_router)


def _of_the_connector(has_router: bool, chance: random.Random) -> Iterator[Trial]:
    def trial(fault: str, expected: Expected) -> Trial:
        runtime = chance.choice(("local", "docker"))
        return Trial(f"{fault} {runtime}", runtime, expected, {}, (fault,))

    for fault, (role, kind) in _OF_THE_CONNECTOR.items():
        replica = chance.randrange(2)
        expected = Expected(("failed",), (kind,), servers=((role, replica),))
        yield _placed(trial(fault, expected), role, replica, has_router)
    for fault, (role, result) in _AFTER_A_KILL.items():
        servers = ((role, 0), *([(None, None)] if result == "hang" else []))
        expected = Expected(("failed",), (result,), servers=servers) if result else PASSES
        own = replace(trial(fault, expected), timeouts={"stall": 5.0} if result == "hang" else {})
        yield _placed(own, role, 0, has_router, kills_the_other=True)


def _placed(
    trial: Trial, role: str, replica: int, has_router: bool, kills_the_other: bool = False
) -> Trial:
    name = f"roles {role}{replica}{' behind a router' * has_router} {trial.name}"
    return replace(trial, name=name, roles=Roles(role, replica, has_router, kills_the_other))
