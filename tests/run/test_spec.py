"""No way of repeating a run loses an option that decided it."""

import json
import shlex
from types import SimpleNamespace

import pytest

from fixtures.nights import BOOM, Nights, Try
from harness.cli import common
from harness.cli.main import _parser
from harness.cli.replay import open_replay
from harness.core.errors import UsageError
from harness.core.plan import Allocation
from harness.core.target import AppliedPatch, Target
from harness.nightly import bisecting
from harness.nightly.changes import command_for
from harness.nightly.observation import RecordedBuild
from harness.run.manifest import describe_case, describe_launch
from harness.run.spec import RunSpec
from harness.scenario.cases import load_cases
from harness.scenario.options import OPTIONS
from harness.scenario.project import find_project
from harness.scenario.settings import Settings, load_settings
from harness.search.bisect.candidates import BisectOptions
from harness.search.bisect.conclusion import PackageChange
from harness.search.bisect.report import _options_to_test
from harness.search.compare.summary import bisect_command
from harness.targets.models import ReadyModel
from tests.scenario.test_options import sample

DECIDING = [option for option in OPTIONS if option.decides_run]
DIFF = "--- a/vllm/a.py\n+++ b/vllm/a.py\n"


def decisive(settings, *left_out):
    names = (option.attribute for option in DECIDING)
    return {name: getattr(settings, name) for name in names if name not in left_out}


def parsed(command):
    return _parser().parse_args(shlex.split(command, comments=True)[1:])


@pytest.fixture
def settings(bench):
    """With every option that decides a run away from its default."""
    options = {option.attribute: sample(option, bench.folder)[0] for option in DECIDING}
    settings = load_settings(find_project(bench.folder), options)
    assert [k for k, v in decisive(settings).items() if v == getattr(Settings(), k)] == []
    settings.rules.touch()
    return settings


@pytest.fixture
def case(bench):
    return load_cases(bench.scenario(model="team/moe", stand_in="tiny-moe"))[0]


@pytest.fixture
def manifest(settings, case):
    patch = AppliedPatch(str(settings.patch), "a file", "ab12", (), (), DIFF)
    changes = {"additions": tuple(settings.additions), "patches": (patch,)}
    target = Target(settings.vllm, settings.vllm, "python", "vllm", {}, **changes)
    model = ReadyModel("tiny-moe", "", True, stands_in_for="team/moe")
    plan = SimpleNamespace(mode="eager", nodes=[], servers=[], overrides=[], stand_ins=[], moved={})
    allocation = Allocation(settings.device, [], [], [], "moe")
    described = describe_case(case, settings, settings.device)
    whole = describe_launch(described, target, settings.runtime, model, allocation, plan)
    return json.loads(json.dumps(whole))


@pytest.fixture
def seen(manifest):
    return SimpleNamespace(
        case="case", manifest=manifest, build=RecordedBuild.of(manifest["target"])
    )


@pytest.fixture
def replayed(bench, manifest):
    """The settings of a replay of one's own recording, or of the same with another maker."""

    def replay(*words, **fields):
        run = Nights(bench.folder / "results").add(
            "0.11.0", Try("case", BOOM, manifest=manifest | fields)
        )
        return open_replay([str(run)], _parser().parse_args(["run", *words]))[1]

    return replay


def test_from_settings_to_a_manifest_a_command_and_settings_again(settings, manifest):
    spec = RunSpec.from_manifest(manifest, RecordedBuild.of(manifest["target"]).pinned)
    assert spec == RunSpec.from_settings(settings)
    assert decisive(spec.apply_to(Settings())) == decisive(settings)
    assert common.settings(parsed(spec.command("run", "case"))) == settings


def test_defaults_print_no_flag():
    assert RunSpec.from_settings(Settings()).command("run", "a[b]") == "vllm-harness run 'a[b]'"


def test_what_an_older_manifest_does_not_say_is_left_to_the_settings(settings, manifest):
    del manifest["base_image"], manifest["share_compile_cache"], manifest["core_dumps"]
    assert RunSpec.from_manifest(manifest, settings.vllm).apply_to(settings) == settings


def test_a_nights_rerun(bench, settings, seen):
    command = command_for(SimpleNamespace(shown_by=seen, rate=None), find_project(bench.folder))
    assert common.settings(parsed(command)) == settings


def test_a_nights_bisection(bench, settings, seen, case, monkeypatch):
    monkeypatch.setattr(bisecting, "_as_bug", lambda *_: None)
    monkeypatch.setattr(bisecting.Searcher, "_case", lambda *_: case)
    monkeypatch.setattr(bisecting, "known_trials", lambda *_: [])
    monkeypatch.setattr(bisecting, "Bisection", lambda *a: SimpleNamespace(run=lambda *_: a[-1]))
    searcher = bisecting.Searcher(find_project(bench.folder), Settings(), None)
    ends = SimpleNamespace(good="0.10.0", bad="0.11.0")
    arguments = SimpleNamespace(failure="it failed"), seen, ends, 60, 60
    assert decisive(searcher._bisect(*arguments), "vllm") == decisive(settings, "vllm")
    settings.rules.unlink()
    assert searcher._bisect(*arguments).rules is None


def test_the_bisection_that_a_comparison_suggests(bench, settings, case):
    settings = settings.model_copy(update={"patch": None})  # with one, it suggests none
    row, project = SimpleNamespace(when=""), find_project(bench.folder)
    command = bisect_command(case, row, ("0.10.0", "0.11.0"), settings, project)
    assert decisive(common.settings(parsed(command)), "vllm") == decisive(settings, "vllm")


def test_the_run_that_a_bisection_suggests_names_no_path_or_token(bench, settings):
    private = "x @ https://me:hunter2hunter2@e.example/x.whl"
    found = SimpleNamespace(
        settings=settings, options=BisectOptions("a", "b"), commit=lambda _: None
    )
    pin = PackageChange("torch", "2.8.0+cu128", "2.9.0")
    again = common.settings(parsed(f"vllm-harness run {_options_to_test(found, '0.11.0', pin)}"))
    changed = {"additions": ["ray==2.9", "torch==2.8.0"]}
    changed |= {option.attribute: None for option in DECIDING if option.is_path}
    assert decisive(again) == decisive(settings) | changed
    found.settings = settings.model_copy(update={"additions": [private]})
    assert "hunter2" not in _options_to_test(found, "0.11.0", pin)


def test_a_replay(settings, replayed):
    again = replayed()
    assert decisive(again, "tiny", "patch") == decisive(settings, "tiny", "patch")
    assert again.patch.read_text() == DIFF


@pytest.mark.parametrize("words", [("--vllm", "0.12.0"), ("--runtime", "local")])
def test_a_replay_elsewhere_leaves_the_base_image_behind(replayed, words):
    again = replayed(*words)
    assert (again.base_image, again.core_dumps) == (None, True)


def test_a_redacted_base_image_is_left_out(replayed):
    assert replayed(base_image="[host-1]/cuda").base_image is None


def test_someone_elses_base_image_needs_trust(replayed, manifest, capsys):
    manifest["target"] |= {"additions": [], "patches": []}
    manifest["scenario"]["env"] = {}
    with pytest.raises(UsageError, match="--trust"):
        replayed(made_by={})
    asked = capsys.readouterr().err
    assert "  it runs with --base-image some/name:1\n" in asked
    assert "--core-dumps" not in asked
    assert "--dependencies-as-of" not in asked


def test_someone_elses_recording_chooses_no_file_here(bench, replayed, settings):
    again = replayed("--trust", made_by={}, results="elsewhere", rules=str(settings.rules))
    assert (again.results, again.rules) == (bench.folder / "results", None)


@pytest.mark.parametrize(
    ("mounts", "version", "pinned"),
    [
        ([], "0.12.1.dev5+g1234abcde", "image:team/image@sha256:ab"),
        (["/cache/vllm"], "0.12.1.dev5+g1234abcde", "nightly"),
        (["/cache/vllm"], f"0.12.1.dev5+g{'a' * 40}", "a" * 40),
    ],
)
def test_a_nightly_is_pinned_to_its_own_image_but_not_to_a_base_image(mounts, version, pinned):
    target = {"spec": "nightly", "version": version, "image_digest": "team/image@sha256:ab"}
    assert RecordedBuild.of(target | {"mounts": mounts}).pinned == pinned
