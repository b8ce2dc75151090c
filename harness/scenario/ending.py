"""The keys of `shutdown` and `fault`: how a case's server comes to its end."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from harness.scenario.values import Section, Switch

_Rank = Annotated[int, Field(strict=True, ge=0)]


class Shutdown(Section):
    signal: Literal["SIGTERM", "SIGINT"] | None = None
    to: Literal["server", "group"] = "server"
    when: Literal["idle", "load", "startup"] = "idle"
    restart: Switch = False


class Fault(Section):
    kill: _Rank | None = None
    freeze: _Rank | None = None

    @model_validator(mode="after")
    def _is_one(self) -> Self:
        if (self.kill is None) == (self.freeze is None):
            raise ValueError("name one rank, as `kill: 1` or as `freeze: 1`")
        return self

    @property
    def rank(self) -> int:
        return self.kill or self.freeze or 0

    @property
    def action(self) -> str:
        return "freeze" if self.kill is None else "kill"
