"""The keys of `shutdown` and `fault`: how a case's server comes to its end."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from harness.scenario.values import Section, Switch, lower

_Rank = Annotated[int, Field(strict=True, ge=0)]


def _signal(value: Any) -> Any:
    return f"SIG{value.upper().removeprefix('SIG')}" if isinstance(value, str) else value


class Shutdown(Section):
    signal: Annotated[Literal["SIGTERM", "SIGINT"], BeforeValidator(_signal)] | None = None
    to: Annotated[Literal["server", "group"], BeforeValidator(lower)] = "server"
    when: Annotated[Literal["idle", "load", "startup"], BeforeValidator(lower)] = "idle"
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
