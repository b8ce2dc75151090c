"""The digests that find a journal and a case's history. Release 0.1.0 computed every literal here.

If one changes, users lose their searches. Mend the code, and never the literal.
"""

from typing import Annotated

import pytest
from pydantic import Field, create_model

from harness.core.cache import digest
from harness.nightly import setting
from harness.scenario.cases import Case
from harness.scenario.load import Limits, Load, RequestKind
from harness.scenario.project import find_project
from harness.scenario.schema import Parallel, Scenario, Timeouts
from harness.scenario.settings import Settings, load_settings
from harness.search.subjects import CaseSubject
from harness.search.trials import circumstances

MIX = [{"prompt": "hi", "weight": 2}, {"tools": [{"name": "f"}]}, {"adapter": "a", "image": True}]
LOADS = [
    *({"pattern": name} for name in ("concurrency", "waves", "one_rank", "sweep")),
    *({"pattern": name} for name in ("long_prompts", "shared_prefix", "disconnect")),
    *({"pattern": name, "rate": 2} for name in ("poisson", "ramp")),
    {"pattern": "soak", "duration": "1m", "seed": 3, "limits": {"ttft": 1}},
    {"pattern": "replay", "file": "requests.jsonl"},
    {"command": ["true"]},
]
EVERY_SECTION = {
    "description": "It has no bearing.",
    "model": {"name": "org/big", "weights": "dummy", "layers": 2},
    "stand_in": "tiny-moe",
    "parallel": {"dp": 2, "ep": True},
    "args": {"max-num-seqs": 4, "compilation-config": {"sizes": [1, 2]}},
    "env": {"A": 1},
    "container": {"image": "vllm/vllm-openai:v0.20.0", "user": 1000},
    "mounts": ["/srv/a:/a"],
    "load": {"mix": MIX, "prompt_tokens": [8, 16]},
    "outputs": {"reference": "eager"},
    "shutdown": {"restart": True},
    "fault": {"kill": 1},
    "timeouts": {"stall": 5},
    "requires": {"gpu_memory": "80GB"},
    "tags": ["nightly"],
}
# The keys, and their digests in a journal's name and in the history.
SCENARIOS = [
    ({"model": "tiny-moe"}, "db9fb9d641ab", "53a040d49d66"),
    (EVERY_SECTION, "6f1d75826534", "b9d9a0b19a53"),
    ({"model": "org/m", "load": LOADS}, "0b6f76f702b4", "1c6b96a15f05"),
    ({"model": "org/m", "script": "job.py", "mode": "graph"}, "7a96484862f2", "7b882e949f44"),
]
EVERY_SETTING = """
with = ["ray==2.9"]
dependencies-as-of = 2026-01-02
runtime = "docker"
tiny = true
share-gpu = true
share-compile-cache = true
strict = true
core-dumps = true
follow-up = "5m"
dump-limit = "2GB"
log-limit = "1GB"
known-good = "0.20.0"
base-image = "ubuntu:24.04"
wheel-index = "https://wheels.example"
image-repository = "example/vllm"
slurm-options = ["--partition=gpu"]
patch = "/srv/fix.patch"
cpu-fallback = false
"""
NO_BEARING = """
vllm = "0.21.0"
results = "elsewhere"
scenarios = ["mine"]
cache-limit = "1GB"
repeat = 2
retries = 1
deadline = "1h"
shard = "1/2"
night = "n"
"""
SETTINGS = [("", "1950373385e2"), (NO_BEARING, "1950373385e2"), (EVERY_SETTING, "64e4284f813a")]


@pytest.fixture
def digests(tmp_path, monkeypatch):
    (tmp_path / "requests.jsonl").write_text("{}\n")
    (tmp_path / "job.py").write_text("pass\n")

    def of(keys, schema=Scenario):
        case = Case("case", tmp_path / "case.yaml", schema.model_validate(keys))
        recorded = case.scenario.model_dump(mode="json", by_alias=True)
        monkeypatch.setattr(setting, "Scenario", schema)
        setting._digest.cache_clear()
        return digest(CaseSubject(case).identity()), setting.scenario_digest(recorded)

    yield of
    setting._digest.cache_clear()


def settings_from(table, folder):
    (folder / "pyproject.toml").write_text(f"[tool.vllm-harness]\n{table}")
    return load_settings(find_project(folder), {"device": "cpu"})


def with_renamed_field(model, old, new, key):
    fields = {name: (field.annotation, field) for name, field in model.model_fields.items()}
    annotation, field = fields.pop(old)
    fields[new] = (annotation, Field(field.default, alias=key))
    return create_model(model.__name__, __base__=model.__base__, **fields)


class LaterLimits(Limits):
    errors: int = 0


class LaterKind(RequestKind):
    audio: str | None = None


class LaterLoad(Load):
    limits: LaterLimits = LaterLimits()
    mix: list[LaterKind] = Field([])


class LaterTimeouts(Timeouts):
    transfer: float = 30.0


class LaterScenario(Scenario):
    limits: LaterLimits = LaterLimits()  # a name that 0.1.0 has in another section
    encoders: dict[str, Parallel] = Field({})
    timeouts: LaterTimeouts = LaterTimeouts()
    load: Annotated[list[LaterLoad], *Scenario.model_fields["load"].metadata] = Field([LaterLoad()])


@pytest.mark.parametrize(("keys", "journal", "history"), SCENARIOS)
@pytest.mark.parametrize("schema", [Scenario, LaterScenario])
def test_a_scenario_keeps_its_digests_when_keys_are_added(digests, schema, keys, journal, history):
    assert digests(keys, schema) == (journal, history)


@pytest.mark.parametrize(
    "later",
    [
        {"limits": {"errors": 1}},
        {"encoders": {"vision": {}}},
        {"timeouts": {"transfer": 1}},
        {"load": {"limits": {"errors": 1}}},
    ],
)
def test_a_later_key_counts_when_it_is_set(digests, later):
    keys, *released = SCENARIOS[0]
    assert not {*digests(keys | later, LaterScenario)} & {*released}


def test_a_scenario_keeps_its_digests_when_a_field_is_renamed(digests):
    renamed = with_renamed_field(Timeouts, "stall", "no_progress", key="stall")
    schema = create_model("Renamed", __base__=Scenario, timeouts=(renamed, renamed()))
    keys, *released = SCENARIOS[1]
    assert [*digests(keys, schema)] == released


@pytest.mark.parametrize(("table", "released"), SETTINGS, ids=["none", "no-bearing", "all"])
def test_settings_keep_their_digest_when_one_is_added_or_renamed(bench, table, released):
    settings = settings_from(table, bench.folder)
    assert digest(circumstances(settings)) == released
    later = create_model("Later", __base__=Settings, namespace=(str, "default"))
    assert digest(circumstances(later.model_construct(**dict(settings)))) == released
    renamed = with_renamed_field(Settings, "additions", "packages", key="with")
    values = dict(settings) | {"packages": settings.additions}
    assert digest(circumstances(renamed.model_construct(**values))) == released
