"""`requires`, options that a vLLM lacks or has renamed, graph modes, layers, and --repeat."""

import json
from dataclasses import replace

import pytest
from junitparser import JUnitXml

from fixtures.bundles import make_environment
from harness.analysis.reports.attempt import Attempt, failure_rates
from harness.analysis.reports.terminal import describe
from harness.core.compat.options import Vocabulary, fit_options
from harness.core.errors import CannotRunHere
from harness.core.verdict import Outcome, Verdict
from tests.support import ALL_PASSED, cause, execute

CUDA = {"device": "cuda"}
OLD = Vocabulary(
    frozenset({"max-model-len", "guided-decoding-backend", "hf-overrides"}),
    frozenset({"api-key", "disable-log-requests"}),
    frozenset({"VLLM_ALL2ALL_BACKEND"}),
)
NEW = Vocabulary(
    frozenset({"all2all-backend", "structured-outputs-config", "hf-overrides"}),
    frozenset({"api-key", "enable-log-requests"}),
    frozenset({"VLLM_PORT"}),
)


@pytest.mark.parametrize(
    ("keys", "options", "reason"),
    [
        ({"requires": {"gpus": 4}}, CUDA, "needs 4 GPUs, and this machine shows 3"),
        ({"requires": {"gpu_memory": "141GB"}}, CUDA, "2 GPUs of at least 141 GB"),
        ({"requires": {"gpus": 3, "compute_capability": 9}}, CUDA, "9.0, and this machine shows 2"),
        ({"requires": {"compute_capability": "10.0"}}, CUDA, "10.0, and this machine shows 0"),
        ({"requires": {"versions": "<0.20"}}, {}, "requires vLLM <0.20, not 0.32.0"),
        ({"requires": {"device": "cuda"}}, {}, "requires the cuda device"),
        ({"requires": {"gpus": 2}}, {}, "no stand_in"),
        ({"args": {"distributed-executor-backend": "ray"}}, {}, "lacks the package ray"),
        ({"args": {"distributed-executor-backend": "ray"}}, CUDA, "lacks the package ray"),
        ({"args": {"all2all-backend": "deepep_low_latency"}}, CUDA, "lacks the package deep-ep"),
        ({"args": {"all2all-backend": "pplx"}}, CUDA, "pplx"),
        ({"mode": "full"}, {}, "full mode needs CUDA graphs"),
        ({"entrypoint": "offline"}, {"share_gpu": True}, "only a server's ranks"),
    ],
)
def test_a_skip_says_why_and_starts_nothing(bench, simulate_gpus, keys, options, reason):
    simulate_gpus(3)
    attempt = bench.run(options=options, **keys)
    assert (attempt.verdict.outcome, "nodes" in attempt.manifest) == ("skipped", False)
    assert reason in attempt.verdict.reason


@pytest.mark.slow
def test_the_gpus_that_fit_are_taken(bench, simulate_gpus):
    simulate_gpus(3)
    requires = {"compute_capability": 9.0, "gpu_memory": "80GB", "versions": ">=0.30"}
    affected = {"versions": "0.32.0", "link": "https://example.org/1"}
    attempt = bench.run(options=CUDA, requires=requires, affected=affected)
    assert [gpu["index"] for gpu in attempt.manifest["gpus"]] == [1, 2]
    assert attempt.verdict.outcome == "passed"
    assert "reported as affected: https://example.org/1" in describe(attempt)


@pytest.mark.slow
def test_a_vllms_flags_are_read_from_its_source(bench):
    bench.double = make_environment(bench.folder / "env", "0.32.0")
    package = next(bench.double.glob("lib/*/site-packages/vllm"))
    sources = {
        "engine/arg_utils.py": 'parser.add_argument("--max-num-seqs")',
        "entrypoints/openai/cli_args.py": "class FrontendArgs:\n    api_key: str",
    }
    for name, source in sources.items():
        (package / name).parent.mkdir(parents=True)  # a module of the same name still wins
        (package / name).write_text(source)
    assert bench.run(args={"max_num_seqs": 4, "api-key": "k"}).verdict.outcome == "passed"
    assert bench.run(args={"swap-space": 4}).verdict.reason == "vLLM 0.32.0 lacks --swap-space"


@pytest.mark.parametrize(
    ("vocabulary", "given", "expected"),
    [
        (OLD, {"all2all-backend": "a"}, {"VLLM_ALL2ALL_BACKEND": "a"}),
        (NEW, {"VLLM_ALL2ALL_BACKEND": "a"}, {"all2all-backend": "a"}),
        (NEW, {"guided-decoding-backend": "b"}, {"structured-outputs-config.backend": "b"}),
        (OLD, {"structured-outputs-config.backend": "b"}, {"guided-decoding-backend": "b"}),
        (NEW, {"rope-scaling": {"factor": 4}}, {"hf-overrides.rope_scaling": {"factor": 4}}),
        (NEW, {"disable-log-requests": True}, {}),
        (OLD, {"enable-log-requests": False}, {"disable-log-requests": True}),
        (NEW, {"VLLM_USE_V1": "0"}, {"VLLM_USE_V1": "0"}),
    ],
)
def test_what_was_renamed_is_translated_and_shown(vocabulary, given, expected):
    env = {name: value for name, value in given.items() if name.isupper()}
    options = fit_options({} if env else given, env, "0.1", vocabulary, False)
    assert (options.flags | options.env, len(options.notes)) == (expected, 1)


def test_abbreviations_and_negations_are_known_but_no_servers_flag_offline():
    flags = {"max-model": 1, "no-hf-overrides": True, "hf-overrides.a": 1, "api-key": "k"}
    assert fit_options(flags, {}, "0.1", OLD, False).flags == flags
    assert fit_options({"x": 1}, {}, "0.1", replace(OLD, server_flags=frozenset()), False).flags
    with pytest.raises(CannotRunHere, match="only the server takes --api-key"):
        fit_options(flags, {}, "0.1", OLD, True)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["piecewise", "full"])
def test_a_graph_mode_is_asked_for_and_proven(bench, simulate_gpus, mode):
    simulate_gpus(2)
    attempt = bench.run(mode=mode, options=CUDA)
    assert (attempt.verdict.checks, mode.upper() in attempt.manifest["nodes"][0]["command"]) == (
        ALL_PASSED,
        True,
    )


@pytest.mark.parametrize(("fault", "mode"), [("downgrades", "full"), ("no-bar", "full")])
def test_a_graph_mode_that_is_changed_or_unproven_fails(bench, simulate_gpus, fault, mode):
    simulate_gpus(2)
    assert cause(bench.run(fault, mode=mode, options=CUDA))[0] == "wrong-topology"


@pytest.mark.slow
def test_a_layer_limit_leaves_the_model_as_it_is(bench):
    text = {"num_hidden_layers": 3, "layer_types": ["a", "b", "c"], "eos_token_id": [1, 2, 3]}
    (folder := bench.folder / "big").mkdir()
    (folder / "config.json").write_text(config := json.dumps({"text_config": text}))
    (folder / "tokenizer.json").write_text("words")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").symlink_to(folder / "tokenizer.json")
    attempt = bench.run(model={"name": "../big", "weights": "dummy", "layers": 2})
    assert "layers: 2 of 3" in attempt.verdict.stand_ins
    served = folder / attempt.manifest["nodes"][0]["command"][2]
    limited = text | {"num_hidden_layers": 2, "layer_types": ["a", "b"]}
    assert json.loads((served / "config.json").read_text()) == {"text_config": limited}
    assert (served / "tokenizer.json").read_text() == "words"
    assert (folder / "config.json").read_text() == config
    assert (served / "1_Pooling/config.json").resolve().is_relative_to(served)


def test_vllm_is_told_the_hub_cache_that_holds_a_sentence_transformers_model(bench):
    (folder := bench.folder / "elsewhere/models--a--b/snapshots/0123").mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    (folder / "modules.json").write_text("[]")
    attempt = bench.run(model=str(folder), parallel={})
    assert attempt.manifest["nodes"][0]["env"]["HF_HUB_CACHE"] == str(bench.folder / "elsewhere")


class TestRepeat:
    def test_the_rate_leaves_errors_out(self):
        outcomes = [Outcome.FAILED] * 3 + [Outcome.PASSED] * 7 + [Outcome.ERROR]
        (rate,) = failure_rates([Attempt("c", {}, Verdict(outcome=o)) for o in outcomes])
        assert str(rate) == "c: failed 3 of 10 (30%; 95% interval 11% to 60%); 1 error not counted"

    @pytest.mark.slow
    def test_on_the_command_line(self, bench):
        bench.scenario("every-other-run", env={"DOUBLE_TURN": str(bench.folder / "turn")})
        bench.scenario(name="skipped", mode="graph")
        done = execute(*bench.command("run", "case", "skipped", "--repeat", "3", "--json"))
        result = json.loads(done.stdout)
        outcomes = [attempt["outcome"] for attempt in result["attempts"]]
        assert (done.returncode, outcomes) == (1, ["passed", "failed", "passed", "skipped"])
        assert [(rate["runs"], rate["failures"]) for rate in result["rates"]] == [(3, 1)]
        (suite,) = JUnitXml.fromfile(f"{result['results']}/junit.xml")
        assert [case.name for case in suite][:3] == ["case", "case #2", "case #3"]

    @pytest.mark.slow
    def test_under_pytest_one_failure_fails_the_test(self, bench):
        bench.scenario("every-other-run", env={"DOUBLE_TURN": str(bench.folder / "turn")})
        done = execute(*bench.pytest_command("--vllm-repeat", "3"))
        assert (done.returncode, "case: failed 1 of 3" in done.stdout) == (1, True)

    @pytest.mark.slow
    def test_a_bad_number_is_bad_usage(self, bench):
        done = execute(*bench.command("run", "tp1", "--repeat", "0"))
        assert (done.returncode, "from 1 to" in done.stderr) == (2, True)
