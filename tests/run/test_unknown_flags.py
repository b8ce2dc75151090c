"""A flag that no vLLM has is an error, and one that another release has is a skip."""

from pathlib import Path

import pytest

from fixtures.bundles import make_environment
from harness.cli.main import main
from harness.core.compat.options import UnknownFlag, Vocabulary, fit_options, unknown_flags
from harness.core.errors import CannotRunHere
from harness.nightly.setting import scenario_digest
from harness.scenario.cases import load_cases
from harness.scenario.inheritance import bundled_folder
from harness.scenario.schema import Scenario
from harness.scenario.writing import keys_of
from tests.support import events

ENGINE = "max-num-seqs max-num-batched-tokens enable-prefix-caching compilation-config device-ids"
TARGET = Vocabulary(frozenset([*ENGINE.split(), "of-tomorrow"]), frozenset(["api-key"]))


def fitted(*names, is_offline=False, **keys):
    scenario = Scenario.model_validate({"model": "a/b", "args": dict.fromkeys(names, 1), **keys})
    return fit_options(scenario.flags, {}, "0.36.0", TARGET, is_offline, scenario.plugin_flags)


@pytest.mark.parametrize("is_offline", [False, True])
@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("max-num-sqes", "did you mean --max-num-seqs?"),
        ("--max_num_sqes", "did you mean --max-num-seqs?"),
        ("max-num-seqss", "did you mean --max-num-seqs?"),
        ("no-enable-prefix-cashing", "did you mean --no-enable-prefix-caching?"),
        ("compilation-confg.mode", "did you mean --compilation-config?"),
        ("swap-spaec", "did you mean --swap-space?"),
        ("of-tomorow", "did you mean --of-tomorrow?"),
        ("-O3", "did you mean --optimization-level?"),
        ("-zq", "list it under `plugin_flags`"),
        ("max-num", "short for several flags"),
        ("guided-decoding", "short for several flags"),
    ],
)
def test_a_misspelt_flag_is_an_error_which_no_skip_hides(name, advice, is_offline):
    with pytest.raises(UnknownFlag) as raised:
        fitted("swap-space", "api-key", name, is_offline=is_offline)
    assert advice in str(raised.value)


@pytest.mark.parametrize(
    "name", ["swap_space", "swap-sp", "no-enable-eplb", "eplb-config.window_size", "-q", "device"]
)
def test_another_releases_flag_is_a_skip(name):
    with pytest.raises(CannotRunHere, match="lacks --"):
        fitted(name)


@pytest.mark.parametrize(
    "name", ["of-tomorrow", "of-tom", "max-num-s", "no-enable-prefix", "-cc.mode", "device-i"]
)
def test_the_targets_own_flag_is_passed_on(name):
    assert len(fitted(name).flags) == 1


def test_a_plugins_flags_are_passed_on_once_they_are_named():
    names = ["npu-graph", "no-npu-fusion", "npu-config.depth"]
    listed = ["--npu_graph", "npu-fusion", "npu-config"]
    assert [*fitted(*names, plugin_flags=listed).flags] == names
    with pytest.raises(UnknownFlag, match="npu-grahp"):
        fitted("npu-grahp", plugin_flags=listed)


def test_the_new_key_changes_no_digest_and_is_written_back():
    plain = Scenario.model_validate({"model": "a/b"}).model_dump(mode="json")
    named = Scenario.model_validate({"model": "a/b", "plugin_flags": ["x"]})
    assert "plugin_flags" not in plain  # a journal is found by these keys
    assert scenario_digest(named.model_dump(mode="json")) == scenario_digest(plain)
    assert keys_of(named)["plugin_flags"] == ["x"]


def test_the_catalogue_has_only_known_flags():
    files = [file for file in bundled_folder().rglob("*.yaml") if not file.name.startswith("_")]
    flags = {flag for file in files for case in load_cases(file) for flag in case.scenario.flags}
    assert flags
    assert unknown_flags(flags, ()) == []


def test_validate_warns_once(bench, capsys):
    args = {"max-num-sqes": 4, "swap-space": 1, "npu-graph": True}
    bench.scenario(args=args, plugin_flags=["npu-graph"], mode=["eager", "graph"])
    assert main(["validate"]) == 0
    (warning,) = capsys.readouterr().err.splitlines()
    assert "case.yaml: warning: --max-num-sqes" in warning


def with_sources(folder, version):
    environment = make_environment(folder, version)
    package = next(environment.glob("lib/*/site-packages/vllm"))
    for name in ("engine/arg_utils.py", "entrypoints/openai/cli_args.py"):
        (package / name).parent.mkdir(parents=True)
        (package / name).write_text('parser.add_argument("--max-num-seqs")')
    return environment


@pytest.mark.slow
def test_the_run_and_the_night_are_not_green(bench, on_double):
    bench.double = with_sources(bench.folder / "env", "0.32.0")
    bench.scenario(name="sound")
    bench.scenario(name="typo", args={"max-num-sqes": 4})
    run = on_double("run", "scenarios", "--night", "n1")
    outcomes = {entry["case"]: entry["verdict"]["outcome"] for entry in run.attempts}
    assert (run.code, outcomes) == (3, {"sound": "passed", "typo": "error"})
    assert events(Path(run.results, "typo"), "placed") == []
    assert main(["report", "--night", "n1"]) != 0


def test_a_bisection_goes_on_past_a_vllm_without_the_flag(scripted):
    def with_flag_since(first):
        def decide(name):
            if name < first:
                fitted("of-next-year")
            return name >= "e"

        return decide

    found = scripted(with_flag_since("c"), "--versions", "a,b,c,d,e,f")
    assert (found.first_bad, found.code) == ("e", 0)
    found = scripted(with_flag_since("z"), "--versions", "a,b,c,d,e,f", "--fresh")
    assert (found.outcome, found.code) == ("bad-end-untestable", 3)
    assert "--of-next-year is a flag of no known release" in found.progress
