"""The types of a recording: that they are true of it, and that mypy holds the code to them."""

import json
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from pydantic import ValidationError

from harness.core.gpus import Gpu
from harness.core.recording import format as files
from harness.core.response import Response
from harness.core.target import AppliedPatch, Target
from harness.nightly.runs import check_manifest, in_brief
from harness.run.spec import RunSpec
from harness.scenario.settings import Settings
from harness.targets.models import ReadyModel

ROOT = Path(__file__).parents[2]
STORED = ROOT / "fixtures/recordings/sim-0.36.0-dp2-ep-graph/manifest.json"
USES = """\
from harness.run.deployment import Deployment
from harness.core.recording.format import EventKind
from harness.core.recording.reader import Recording

def use(run: Deployment, recording: Recording) -> None:
    run.record(EventKind.EXIT, node=0, pid=1, code=0)
    run.record(EventKind.EXIT, node=0, pid=1, code=0, omm=True)  # wrong
    run.record(EventKind.EXIT, node=0, pid="1", code=0)  # wrong
    run.record(EventKind.EXIT, node=0, pid=1)  # wrong
    for exit in recording.all(EventKind.EXIT):
        print(exit.fields["pid"] + 1, exit.fields.get("oom"), "oom" in exit.fields)
        print(exit.fields["pdi"])  # wrong
        print(exit.fields["code"] + 1)  # wrong
        print(exit.fields.get("omm"))  # wrong
    print(recording.manifest["target"]["verison"])  # wrong
    print(recording.manifest.get("target", {}).get("verison"))  # wrong
    recording.manifest["strict"] = "yes"  # wrong
"""


@pytest.mark.slow
def test_mypy_finds_each_wrong_key_and_type(tmp_path):
    (file := tmp_path / "uses.py").write_text(USES)
    command = [sys.executable, "-m", "mypy", file]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    found = {int(number) for number in re.findall(r"uses\.py:(\d+):.* error", said)}
    assert found == {n for n, line in enumerate(USES.splitlines(), 1) if "# wrong" in line}, said


@pytest.mark.parametrize(
    ("written", "declared"),
    [
        (Response, files.AnswerFields),
        (Target, files.TargetFields),
        (AppliedPatch, files.PatchFields),
        (ReadyModel, files.ModelFields),
        (Gpu, files.GpuFields),
    ],
)
def test_what_is_recorded_whole_has_the_declared_fields(written, declared):
    not_recorded = {"vocabulary", "vectors", "recipe", "code", "shares_host", "remote"}
    not_recorded |= {"files"} if written is Target else set()
    names = {field.name for field in fields(written)} - not_recorded
    assert names == set(declared.__annotations__)


def test_each_recorded_option_is_a_declared_field():
    recorded = RunSpec.from_settings(Settings()).manifest_fields()
    assert recorded.keys() == files.OptionFields.__annotations__.keys()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: m.pop("mode"), "mode: Field required"),
        (lambda m: m.update(model=[]), "model: Input should be a valid dictionary"),
        (lambda m: m["topology"].update(tp="2"), "topology.tp: Input should be a valid integer"),
        (
            lambda m: m["topology"].update(dp=0),
            "topology.dp: Input should be greater than or equal to 1",
        ),
        (
            lambda m: m["target"].update(patches=[{"source": "pr:1"}]),
            "target.patches.0.digest: Field required",
        ),
    ],
)
def test_a_damaged_manifest_names_its_field(damage, message):
    manifest = json.loads(STORED.read_text())
    check_manifest(manifest)
    damage(manifest)
    with pytest.raises(ValidationError) as raised:
        check_manifest(manifest)
    assert in_brief(raised.value) == message
