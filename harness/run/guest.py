"""A program that sends its own requests, between a server's startup and its load."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Address(NamedTuple):
    url: str
    model: str
    api_key: str | None
    recording: Path


class Guest(NamedTuple):
    invite: Callable[[Address], None]
    has_left: Callable[[], bool]
