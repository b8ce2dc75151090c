"""From the options to the two vLLMs."""

from collections.abc import Sequence
from typing import NamedTuple

from harness.deploy.placement import choose_device
from harness.errors import UsageError
from harness.settings import Settings
from harness.target_spec import parse_spec
from harness.targets.pull_request import base_of


class Sides(NamedTuple):
    old: Settings
    new: Settings
    is_patch: bool  # NEW is OLD with a patch


def sides_of(named: Sequence[str], settings: Settings) -> Sides:
    """With fewer than two named, OLD is the base of the patched target in the settings."""
    # Reruns for evidence would be spent again on every launch that fails.
    new = settings.model_copy(update={"follow_up": 0.0, "known_good": None})
    base = base_of(new.vllm, choose_device(new), new) if new.vllm else None
    if len(named) == 2:
        old: str | None = named[0]
        bases = [base, new.vllm if new.patch else None]
        is_patch = parse_spec(named[0]) in [parse_spec(name) for name in bases if name]
    elif base or new.patch:
        old, is_patch = base or new.vllm, True
    else:
        raise UsageError("--against-base needs --patch, or a pull request as in --vllm pr:123")
    return Sides(new.model_copy(update={"vllm": old, "patch": None}), new, is_patch)
