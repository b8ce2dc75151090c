import json

import pytest

from harness.core.errors import UsageError
from harness.scenario.cases import load_cases
from harness.scenario.catalogue import select_cases
from harness.scenario.project import Project

MODEL = "model: tiny-moe\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content):
        file = tmp_path / "s.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_cases(file)

    return load


def test_only_the_model_is_required(load):
    (case,) = load(MODEL)
    assert (case.id, case.scenario.parallel.topology.world_size) == ("s", 1)


def test_the_catalogue_has_report_a_with_its_control(tmp_path):
    cases = {case.id: case.scenario for case in select_cases(Project(tmp_path, None), ["dp2_ep"])}
    assert {name: (s.mode, s.parallel.ep, bool(s.known_failure)) for name, s in cases.items()} == {
        "dp2_ep[eager]": ("eager", True, True),
        "dp2_ep[graph]": ("graph", True, True),
        "dp2_ep[control-eager]": ("eager", False, False),
    }
    assert {scenario.parallel.dp for scenario in cases.values()} == {2}


def test_a_matrix_crosses_its_axes_and_a_variant_fixes_one(load):
    cases = load(
        MODEL + "mode: [eager, graph]\nparallel: {dp: 2}\n"
        "matrix: {parallel.tp: [1, 2], args.max-num-seqs: [8]}\n"
        "variants: {wide: {parallel: {tp: 4}, mode: eager}}\n"
    )
    assert [(case.id, case.scenario.parallel.topology.world_size) for case in cases] == [
        ("s[tp1-max_num_seqs_8-eager]", 2),
        ("s[tp1-max_num_seqs_8-graph]", 2),
        ("s[tp2-max_num_seqs_8-eager]", 4),
        ("s[tp2-max_num_seqs_8-graph]", 4),
        ("s[wide-max_num_seqs_8-eager]", 8),
    ]


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("paralel: {dp: 2}", 2, "unknown key 'paralel'; did you mean 'parallel'?"),
        ("tp: 2", 2, "it belongs under 'parallel'"),
        ("load:\n  requests: 1\n  promt_tokens: 5", 4, "did you mean 'prompt_tokens'?"),
        ("mode: eager\nmode: graph", 3, "'mode' is repeated from line 2"),
        ("parallel:\n  dp: two", 3, "got 'two', but expected a whole number"),
        ("parallel: {dp: true}", 2, "expected a whole number"),
        ("parallel: {dp: 0}", 2, "greater than or equal to 1"),
        ("parallel:\n  dp: 2\n  tp: 2\n  ep: 2", 5, "vLLM fixes it at dp x tp = 4"),
        ("parallel: {ep: true}", 2, "needs two ranks"),
        ("parallel: {dp: 2, ep: maybe}", 2, "write true, false or the size"),
        ("parallel: {tp: 2}\nargs:\n  tensor_parallel_size: 4", 4, "contradicts parallel.tp (2)"),
        ("args: {-dp: 2}", 2, "contradicts parallel.dp (1)"),
        ("args: {tensor-parallel: 2}", 2, "contradicts parallel.tp (1)"),
        ("args: {enable-expert-parallel: true}", 2, "contradicts parallel.ep (false)"),
        ("parallel: {dp: 2, ep: on}\nargs: {no-enable-expert-parallel: yes}", 3, "contradicts"),
        ("mode: [eager, graph]\nargs: {enforce-eager: true}", 3, "contradicts mode"),
        ("args: {compilation-config: {cudagraph_mode: NONE}}", 2, "turns CUDA graphs off"),
        ("args: {port: 9256}", 2, "fresh loopback port"),
        ("args: {max-model-len: 32}", 2, "a request takes 80 tokens"),
        ("args:\n  max-num-seqs: 1\n  --max_num_seqs: 2", 4, "repeated from line 3"),
        ("args:\n  trust-remote-code:", 3, "write `true` for a switch"),
        ("args: [--enforce-eager]", 2, "expected `key: value` entries"),
        ("env: {CUDA_VISIBLE_DEVICES: 1}", 2, "the harness assigns GPUs"),
        ("env: {VLLM_LOGGING_LEVEL: ERROR}", 2, "need vLLM's INFO lines"),
        ("mode:\n  - eager\n  - grahp", 4, "did you mean 'graph'?"),
        ("mode: []", 2, "needs a list of values"),
        ("mode: [eager, eager]", 2, "two cases are called s[eager]"),
        ("timeouts: {startup: soon}", 2, "write it like 90s"),
        ("stand_in: tiny-mo", 2, "did you mean 'tiny-moe'?"),
        ("stand_in: tiny-dense\nparallel: {dp: 2, ep: true}", 2, "has no experts"),
        ("stand_in: ./nowhere", 2, "there is no folder"),
        ("matrix:\n  parallel.tp:\n    - 1\n    - x", 5, "expected a whole number"),
        ("matrix:\n  parallel.tq: [1]", 3, "unknown key 'parallel.tq'"),
        ("variants:\n  a:\n    parallel: {dq: 1}", 4, "unknown key 'parallel.dq'"),
        ("known_failure:\n  kind: hang\n  message: x\n  reason: y", 2, "`device` or `versions`"),
        ("known_failure: {device: cpu, kind: hang, message: x}", 2, "add `reason` or `link`"),
        ("known_failure:\n  device: cpu\n  kind: hnag", 4, "did you mean 'hang'?"),
        *[
            (f"known_failure:\n  - message: '{pattern}'", 3, "matches every failure")
            for pattern in (".*", ".+", ".", r"\w+", "x|")
        ],
        ("known_failure:\n  - message: '('", 3, "not a regular expression"),
        ("known_failure:\n  - versions: [0.10]", 3, "write a range in quotes"),
        ("load: {requests: 10000, prompt_tokens: 9999}", 2, "send fewer"),
        ("seed:\xa01\nmode: eager", 3, "no-break spaces"),
        ("```", 2, "remove the Markdown fence"),
        ("known_failure: {device: cpu, kind: machine, message: x}", 2, "always an error"),
        ("format: 2", 2, "upgrade it"),
        ("load:\n    limits:\n\tttft: 1", 4, "use spaces, not tabs"),
        ("---\nmodel: x", 2, "a second YAML document"),
        ("description: !!python/object/apply:os.getcwd []", 2, "is not supported"),
        ("args: &a {x: *a}", 2, "inside what it stands for"),
        (f"matrix: {{seed: {list(range(50))}, load.requests: {[1] * 50}}}", 2, "2500 cases"),
    ],
)
def test_a_mistake_gives_file_line_cause_and_fix(load, text, line, words):
    with pytest.raises(UsageError) as raised:
        load(MODEL + text + "\n")
    reports = str(raised.value).splitlines()
    assert any(r.startswith(f"s.yaml:{line}: ") and words in r for r in reports), reports


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "model: tiny-dense"),
        ("mode: eager", "'model' is missing"),
        ("modle: x", "did you mean 'model'"),
        ('model: "\\UFFFFFFFF"', "escape or a %YAML version"),
        ("%YAML 1.9\n---\nmodel: m", "escape or a %YAML version"),
        (b"a: \xe9", "not UTF-8"),
    ],
)
def test_a_file_that_is_no_scenario(load, content, words):
    with pytest.raises(UsageError, match=words):
        load(content)


def test_all_mistakes_are_reported_once(load):
    with pytest.raises(UsageError) as raised:
        load(MODEL + "mode: [eager, graph]\nseed: x\nlod: {}\n")
    assert [line[:9] for line in str(raised.value).splitlines()] == ["s.yaml:3:", "s.yaml:4:"]


CLEAN = MODEL + "parallel: {dp: 2, ep: true}\nmode: eager\ntimeouts: {stall: 90s}\n"


def test_variables_and_revisions_stay_as_typed(load):
    (case,) = load("model: {name: a/b, revision: 0123e4}\nenv: {ARCH: 12.10, A: true, B: off}")
    assert case.scenario.model.revision == "0123e4"
    assert case.scenario.env == {"ARCH": "12.10", "A": "1", "B": "off"}


def test_args_may_repeat_what_parallel_says(load):
    (case,) = load(MODEL + "parallel: {tp: 2, ep: 2}\nargs: {-tp: 2}")
    assert case.scenario.flags == {"tensor-parallel-size": 2}


class TestExtends:
    def test_a_file_starts_from_anothers_keys(self, tmp_path):
        (tmp_path / "_base.yaml").write_text(
            "model: tiny-moe\nargs: {a: 1, b: 2}\nmatrix: {parallel.tp: [1, 2], seed: [3, 4]}"
        )
        (tmp_path / "heir.yaml").write_text("extends: _base\nargs: {b: 3}\nparallel: {tp: 4}")
        cases = select_cases(Project(tmp_path, {"scenarios": ["."]}), [])
        assert [case.id for case in cases] == ["heir[seed_3]", "heir[seed_4]"]
        assert (cases[0].scenario.args, cases[0].scenario.parallel.tp) == ({"a": 1, "b": 3}, 4)

    def test_a_bundled_scenario_keeps_its_replay_file(self, tmp_path):
        (tmp_path / "mine.yaml").write_text("extends: tp4_guided_json_19483")
        assert load_cases(tmp_path / "mine.yaml")[0].scenario.load[0].file.startswith("/")

    def test_a_value_that_replaces_a_list_has_its_own_line(self, tmp_path):
        (tmp_path / "mine.yaml").write_text("extends: tp2\nmode: eagre")
        with pytest.raises(UsageError, match=r"mine\.yaml:2: mode"):
            load_cases(tmp_path / "mine.yaml")

    def test_or_from_the_bundled_scenario_of_its_name(self, tmp_path):
        (tmp_path / "tp2.yaml").write_text("extends: tp2\nmatrix: {mode: [full]}")
        (case,) = load_cases(tmp_path / "tp2.yaml")
        assert (case.id, case.scenario.parallel.tp) == ("tp2[full]", 2)

    @pytest.mark.parametrize(
        ("base", "message"),
        [
            ("model: m\nsed: 1", "_base.yaml:2: unknown key 'sed'"),
            ("model: m\nmatrix: 3", "_base.yaml:2: matrix must be"),
            ("extends: heir", "_base.yaml:1: extends: heir.yaml ends up extending itself"),
            ("extends: dp2ep", "nor a bundled scenario; did you mean 'dp2_ep'"),
            ("extends: [a, b]", "takes one file"),
        ],
    )
    def test_a_mistake_is_shown_in_the_file_that_has_it(self, tmp_path, base, message):
        (tmp_path / "_base.yaml").write_text(base)
        (tmp_path / "heir.yaml").write_text("extends: _base.yaml")
        with pytest.raises(UsageError, match=message):
            load_cases(tmp_path / "heir.yaml")


def test_exclude_drops_combinations_but_not_a_variants(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "model: m\nmode: [eager, graph]\n"
        "matrix: {parallel: [{tp: 2}, {tp: 2, dp: 2}],"
        " exclude: [{parallel: {dp: 2}, mode: graph}]}\n"
        "variants: {mine: {mode: graph}}"
    )
    assert [case.id[2:-1] for case in load_cases(tmp_path / "s.yaml")] == [
        *("tp2-eager", "tp2-graph", "tp2-dp2-eager", "mine-tp2-graph", "mine-tp2-dp2-graph")
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("matrix: {seed: [1, 2], exclude: [{sed: 1}]}", r"excludes no case; use the axes \(seed"),
        ("matrix: {seed: [1], exclude: [{seed: 1}]}", "excludes every case"),
        ("matrix: {seed: [1], exclude: {seed: 1}}", "needs a list of combinations"),
        ("exclude: []", "belongs under 'matrix'"),
        ("stand_in: {name: a/b, layers: 2}", "add `weights: dummy`"),
        ("stand_in: {name: a/b, layers: 1, weights: dummy}\nparallel: {pp: 2}", "needs a layer"),
        ("fault: {kill: 1}", "the ranks are 0 to 0"),
        ("fault: {kill: 0, freeze: 0}", "name one rank"),
        ("fault: {kill: 0}\nshutdown: {when: load}", "must end unasked"),
        ("shutdown: {signal: SIGKILL}", "'SIGKILL' is not allowed"),
        ("shutdown: {when: startup}\noutputs: true", "has no outputs"),
        ("outputs: {reference: one_rank}", "has one rank itself"),
        ("outputs: {reference: eager}\nargs: {load_format: dummy}", "dummy weights"),
        ("outputs: {tolerance: 0.1, under_load: off}", "needs a `reference`"),
        ("outputs: {under_load: true}\nentrypoint: offline", "under_load"),
        ("shutdown: {when: startup}\nload: {command: [a]}", "gets no load"),
        ("load: {pattern: concurrency, concurrency: 64}", "never reach"),
        ("load: {output_tokens: 1, limits: {itl: 1s}}", "no itl"),
        ("outputs: {reference: one_rnak}", "is no reference"),
        ("entrypoint: offline\nload: {pattern: soak, duration: 1}", "soak needs a server"),
        ("entrypoint: offline\nfault: {kill: 0}", "no meaning with the entrypoint offline"),
        ("entrypoint: script", "needs `script`"),
        ("script: s.yaml --fast", "write a list"),
        ("script: s.yaml\nargs: {a: 1}", "`args` has no meaning"),
        ("requires: {gpu_memory: 80}", "add the unit"),
        ("requires: {compute_capability: 90}", "no compute capability"),
        ("requires: {gpus: 1}\nparallel: {tp: 2}", "less than the number of ranks"),
        ("mode: full\nargs: {cc.cudagraph_mode: PIECEWISE}", "keep one"),
    ],
)
def test_a_mistake_in_what_a_case_asks_for(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(f"model: a/b\n{text}")
    with pytest.raises(UsageError, match=f"s.yaml:[23]: .*{message}"):
        load_cases(tmp_path / "s.yaml")


def test_the_headline_command_selects_one_file_of_the_catalogue(tmp_path):
    cases = select_cases(Project(tmp_path, None), [])
    assert {case.file.name for case in cases if "dp2_ep" in case.id} == {"dp2_ep.yaml"}
    assert [case.id for case in cases if not (case.scenario.stand_in and case.scenario.tags)] == []


def test_a_resolved_scenario_loads_again(load):
    (case,) = load(CLEAN + "known_failure: {versions: '0.10.2', kind: hang, message: x, link: y}")
    assert load(json.dumps(case.scenario.model_dump(mode="json")))[0].scenario == case.scenario


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("dp2_pe", "did you mean 'dp2_ep'?"),
        ("dp2_ep[control]", "did you mean 'dp2_ep[control-eager]'?"),
        ("gone.yaml", "no such file"),
    ],
)
def test_an_unknown_name(tmp_path, name, words):
    with pytest.raises(UsageError) as raised:
        select_cases(Project(tmp_path, None), [name])
    assert words in str(raised.value)
