"""The keys of a scenario file. docs/scenarios.md is their manual."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    JsonValue,
    ValidationInfo,
    WrapSerializer,
    field_validator,
    model_serializer,
    model_validator,
)

from harness.core.compat.flags import canonical_flag, dcp_in
from harness.core.topology import DECODE, PREFILL, Topology
from harness.scenario.accuracy import Accuracy
from harness.scenario.load import CaseLimits, Load
from harness.scenario.roles import MOST_REPLICAS, Router, keys_of_role
from harness.scenario.sections import (
    Affected,
    Container,
    Fault,
    KnownFailure,
    Model,
    Mount,
    Outputs,
    Requires,
    Shutdown,
)
from harness.scenario.values import (
    Duration,
    Section,
    Seed,
    Size,
    Switch,
    Text,
    matching,
    names_in,
    words,
    written_as,
)

SCENARIO_FORMAT = 1
# These change what a failure is called, and not whether it happens.
COMMENTARY = {"description", "tags", "affected", "known_failure"}


def _ep(value: Any) -> Any:
    if not isinstance(value, int):
        raise ValueError(f"{value!r} is not allowed; write true, false or the size dp x tp")
    return value


def _without_dropped(entries: Any) -> Any:
    if not isinstance(entries, dict):
        return entries
    return {name: value for name, value in entries.items() if value is not None}


def _env_value(value: Any) -> str:
    if isinstance(value, bool):
        # vLLM reads most switches with int(), and "1" satisfies the others too.
        return str(int(value))
    if not isinstance(value, str | int | float) or "\0" in str(value):
        raise ValueError('the value must be text or a number; write "" for an empty one')
    return str(value)


def _script(value: Any) -> Any:
    return [value] if isinstance(value, str) else words(value)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, dict) else value


def _unlisted(items: list[Any], serialize: Callable[[list[Any]], list[Any]]) -> Any:
    return serialize(items)[0] if len(items) == 1 else serialize(items)


Mode = Literal["eager", "graph", "piecewise", "full"]
_FlagName = Annotated[
    str, matching(r"-{0,2}[A-Za-z][\w.+-]*", "a flag's name; write `name: value`")
]
_EnvName = Annotated[str, matching(r"[A-Za-z_]\w*", "a variable's name; write `NAME: value`")]
_EnvValue = Annotated[
    str, BeforeValidator(_env_value), written_as("string", "number", "boolean", "null")
]
_Bytes = Annotated[ByteSize, Field(ge=1 << 20), written_as("string", "integer")]
_Tag = Annotated[
    str, matching(r"[A-Za-z]\w*", "a tag; use a letter, and then letters, digits and _")
]


class Parallel(Section):
    """The `parallel` section: how many ranks there are of each kind."""

    dp: Size = 1
    tp: Size = 1
    pp: Size = 1
    ep: Annotated[bool | int, BeforeValidator(_ep)] = False
    dcp: Size = 1
    load_balancing: Literal["internal", "hybrid", "external"] = "internal"

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, serialize: Callable[["Parallel"], dict[str, Any]]) -> Any:
        """Leaves out later keys at their defaults, so that 0.1.0 can still replay the case."""
        unused = (("dcp", 1), ("load_balancing", "internal"))
        return dict(item for item in serialize(self).items() if item not in unused)

    @property
    def topology(self) -> Topology:
        return Topology(self.dp, self.tp, self.pp, bool(self.ep), self.dcp)


class Role(Section):
    """One entry of `roles`: how many servers there are, and how they differ from the scenario."""

    replicas: Annotated[int, Field(strict=True, ge=1, le=MOST_REPLICAS)] = 1
    parallel: Parallel | None = None
    nodes: Size | None = None
    mode: Mode | None = None
    args: dict[_FlagName, JsonValue] | None = None
    plugin_flags: list[Annotated[_FlagName, AfterValidator(canonical_flag)]] | None = None
    env: dict[_EnvName, _EnvValue | None] | None = None
    shm_size: _Bytes | None = None

    @model_serializer(mode="wrap")
    def _only_given_keys(self, serialize: Callable[["Role"], dict[str, Any]]) -> Any:
        """A default that is written out overrides the scenario's value, and any other must not."""
        keys = {key: value for key, value in serialize(self).items() if value is not None}
        if own := self.parallel:
            given = (key for key in Parallel.model_fields if key in own.model_fields_set)
            keys["parallel"] = {key: getattr(own, key) for key in given}
        return keys


class Roles(Section):
    """The `roles` section: the servers that compute prompts, and those that generate."""

    prefill: Role
    decode: Role

    @model_validator(mode="before")
    @classmethod
    def _without_dropped_keys(cls, keys: Any) -> Any:
        """`prefill:` with nothing after it is a role like `prefill: {}`."""
        if not isinstance(keys, dict):
            return keys
        return {role: {} if own is None else own for role, own in keys.items()}


class Replica(NamedTuple):
    """One `vllm serve` of a case, with its own keys. Without roles, a case has just one."""

    role: str | None
    number: int
    scenario: "Scenario"


class Timeouts(Section):
    """The `timeouts` section: how long to wait for the start, for a token and for the stop."""

    startup: Duration = 900.0
    stall: Duration = 60.0
    shutdown: Duration = 60.0


class Scenario(Section):
    """The settings of one case: a scenario file after `matrix` and `variants` are expanded."""

    format: Literal[1] = 1
    description: str = ""
    model: Model
    stand_in: Model | None = None
    parallel: Parallel = Parallel()
    nodes: Size = 1
    roles: Roles | None = None
    router: Router | None = None
    mode: Mode | None = None
    entrypoint: Literal["serve", "offline", "script"] = "serve"
    script: Annotated[list[Text], BeforeValidator(_script), Field(min_length=1)] | None = None
    placeholder_prompt: Switch = True
    args: Annotated[dict[_FlagName, JsonValue], BeforeValidator(_without_dropped)] = {}
    plugin_flags: list[Annotated[_FlagName, AfterValidator(canonical_flag)]] = []
    env: Annotated[dict[_EnvName, _EnvValue], BeforeValidator(_without_dropped)] = {}
    container: Container = Container()
    mounts: list[Mount] = []
    load: Annotated[
        list[Load], BeforeValidator(_listed), Field(min_length=1), WrapSerializer(_unlisted)
    ] = [Load()]
    limits: CaseLimits = CaseLimits()
    outputs: Outputs | None = None
    accuracy: Accuracy | None = None
    shutdown: Shutdown = Shutdown()
    fault: Fault | None = None
    timeouts: Timeouts = Timeouts()
    shm_size: _Bytes = ByteSize(16 << 30)
    seed: Seed = 0
    tags: list[_Tag] = []
    requires: Requires = Requires()
    affected: Affected | None = None
    known_failure: Annotated[list[KnownFailure], BeforeValidator(_listed)] = []

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, keys: dict[str, Any]) -> dict[str, Any]:
        if keys.get("outputs") is False:
            keys = keys | {"outputs": None}
        if keys.get("script") is not None and keys.get("entrypoint") is None:
            keys = keys | {"entrypoint": "script"}
        return keys

    @field_validator("outputs")
    @classmethod
    def _with_defaults(cls, outputs: Outputs | None, info: ValidationInfo) -> Outputs | None:
        loads = info.data.get("load")
        return outputs and outputs.for_api(loads[0].api if loads else "")

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, serialize: Callable[["Scenario"], dict[str, Any]]) -> Any:
        """Leaves out later keys that are empty, so that 0.1.0 can still replay the case."""
        later = ("plugin_flags", "limits", "accuracy", "roles", "router")
        return {k: v for k, v in serialize(self).items() if v or k not in later}

    def topology_with(self, has_stand_in: bool) -> Topology:
        """Gives the sizes with a DCP size from `args`, which a stand-in does not get."""
        given = 1 if has_stand_in else dcp_in(self.args)
        return replace(self.parallel.topology, dcp=max(self.parallel.dcp, given))

    def of_role(self, role: str) -> "Scenario":
        """Returns the scenario of one role's server, as if it ran alone and without a fault."""
        keys = self.model_dump(mode="json", include={*Role.model_fields, "model", "roles"})
        own = Scenario.model_validate(keys_of_role(keys, role))
        changes = {key: getattr(own, key) for key in Role.model_fields if key != "replicas"}
        return self.model_copy(update=changes | dict.fromkeys(("roles", "router", "fault")))

    @property
    def replicas(self) -> list[Replica]:
        """Every server of the case, the prefillers first."""
        if not self.roles:
            return [Replica(None, 0, self)]
        return [
            Replica(role, number, own)
            for role in (PREFILL, DECODE)
            for own in [self.of_role(role)]
            for number in range(getattr(self.roles, role).replicas)
        ]

    @property
    def ranks(self) -> int:
        """The number of ranks in all servers together."""
        return sum(one.scenario.parallel.topology.world_size for one in self.replicas)

    @property
    def for_clients(self) -> "Scenario":
        """The scenario as requests meet it: all decoders' DP engines count as one server's."""
        if not self.roles:
            return self
        decode = self.of_role(DECODE)
        engines = {"dp": decode.parallel.dp * self.roles.decode.replicas}
        whole = {"roles": self.roles, "router": self.router, "fault": self.fault}
        parallel = decode.parallel.model_copy(update=engines)
        return decode.model_copy(update=whole | {"parallel": parallel})

    @property
    def pooling_api(self) -> str | None:
        """`embeddings` or `score`, if the load is for a pooling model."""
        return next((load.api for load in self.load if load.is_pooling), None)

    @property
    def reference(self) -> str | None:
        """The one further launch that outputs and accuracy are compared with."""
        sections = (self.outputs, self.accuracy)
        return next((one.reference for one in sections if one and one.reference), None)

    @property
    def uses_ray(self) -> bool:
        backends = ("distributed-executor-backend", "data-parallel-backend")
        return "ray" in map(self.flags.get, backends)

    @property
    def checks_offloading(self) -> bool:
        return any(load.pattern == "offload" for load in self.load)

    @property
    def fails_under_load(self) -> bool:
        """Whether a difference in the outputs under load is a failure, and not only a note."""
        return self.outputs is not None and self.outputs.under_load == "fail"

    @property
    def secret_names(self) -> list[str]:
        return names_in([self.args, self.env, self.roles and self.roles.model_dump()])

    @property
    def flags(self) -> dict[str, JsonValue]:
        """`args` under the long, dashed names of its flags."""
        return {canonical_flag(name): value for name, value in self.args.items()}
