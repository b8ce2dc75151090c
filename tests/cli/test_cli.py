import json

import pytest

from harness.cli.main import main
from tests.plugin.test_plugin import KNOWN
from tests.support import COMMAND, execute


@pytest.fixture
def cli(bench, capfd):
    def run(*arguments):
        is_launching = arguments[0] in ("run", "doctor")
        given = bench.command(arguments[0])[1:] if is_launching else arguments[:1]
        return main([*given, *arguments[1:]]), *capfd.readouterr()

    return run


@pytest.mark.parametrize(
    ("keys", "exit_code"),
    [
        ({}, 0),
        ({"faults": "exception:0:load", "known_failure": KNOWN}, 0),
        ({"faults": "short-output"}, 1),
        ({"seed": "x"}, 2),
        ({"faults": "stale-server"}, 3),
        ({"mode": "graph"}, 3),
        ({"mode": ["eager", "graph"]}, 0),
    ],
)
def test_exit_codes(bench, cli, keys, exit_code):
    bench.scenario(**keys)
    assert cli("run", "case")[0] == exit_code


def test_json_is_alone_on_standard_output(bench, cli):
    _, out, err = cli("run", str(bench.scenario()), "--json")
    assert json.loads(out)["attempts"][0]["verdict"]["outcome"] == "passed"
    assert "Starting case" in err


def test_every_file_is_checked_before_the_first_one_runs(bench, cli):
    bench.scenario(name="good")
    bench.scenario(name="wrong", seed="x")
    code, _, err = cli("run", "good", "wrong")
    assert (code, err.partition(": ")[0]) == (2, "scenarios/wrong.yaml:6")
    assert not (bench.folder / "results").exists()


@pytest.mark.slow
def test_list_shows_the_catalogue_until_there_are_scenarios_of_ones_own(bench, cli):
    assert "dp2_ep[control-eager]" in cli("list")[1]
    bench.scenario(description="mine")
    assert cli("list")[1].split() == ["case", "dp=2", "tp=1", "pp=1", "ep=off", "mine"]


def test_validate_prints_the_resolved_cases_without_secrets(bench, cli):
    file = bench.scenario(mode=["eager", "graph"], env={"HF_TOKEN": "hf_abcdefghijk"})
    code, out, _ = cli("validate", str(file), "--json")
    cases = [(case["case"], case["env"]["HF_TOKEN"]) for case in json.loads(out)]
    assert (code, cases) == (0, [("case[eager]", "[masked]"), ("case[graph]", "[masked]")])


@pytest.mark.slow
def test_doctor(bench, cli, simulate_gpus):
    def statuses(*arguments):
        code, out, _ = cli("doctor", "--json", *arguments)
        return code, {check["name"]: check["status"] for check in json.loads(out)["checks"]}

    code, checks = statuses()
    assert (code, checks["target"], checks["device"]) == (0, "ok", "warning")
    simulate_gpus(0)
    bench.scenario(seed="x")
    code, checks = statuses("--device", "cuda")
    assert (code, checks["device"], checks["scenarios"]) == (3, "error", "error")


def test_options_outrank_pyproject_whose_paths_start_at_its_folder(bench, monkeypatch):
    table = '[tool.vllm-harness]\nresults = "out"\nshare-gpu = true\ndevice = "cuda"\n'
    (bench.folder / "pyproject.toml").write_text(table)
    monkeypatch.chdir(bench.scenario().parent)
    settings = bench.settings()
    assert (settings.results, settings.share_gpu) == (bench.folder / "out", True)
    assert settings.device == "cpu"


def test_a_mistake_in_pyproject(bench, cli):
    (bench.folder / "pyproject.toml").write_text("[tool.vllm-harness]\nshare_gpu = true\n")
    code, _, err = cli("doctor")
    assert code == 2
    assert "unknown key 'share_gpu'; did you mean 'share-gpu'?" in err


def test_no_scenario_drops_out_in_silence(bench, cli):
    folder = bench.scenario().parent
    (folder / "other.yaml").write_text("users: 1\n")
    assert "other.yaml: passed over" in cli("validate")[2]
    (folder / "typo.yaml").write_text("modle: tiny-dense\n")
    assert "typo.yaml:1: unknown key" in cli("validate")[2]
    assert {line.partition(":")[0] for line in cli("validate", "scenarios")[2].splitlines()} == {
        "scenarios/other.yaml",
        "scenarios/typo.yaml",
    }
    (bench.folder / "pyproject.toml").write_text('[tool.vllm-harness]\nscenarios = ["scenaros"]\n')
    assert "there is no folder" in cli("validate")[2]


def test_two_cases_of_one_name_are_refused(bench, cli):
    file = bench.scenario()
    file.with_suffix(".yml").write_text(file.read_text())
    code, _, err = cli("list")
    assert code == 2
    assert "both have case" in err


def test_an_ascii_locale_escapes_what_it_cannot_print(bench, monkeypatch):
    scenario = bench.scenario(description="Zo\u00eb's model")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = execute(COMMAND, "list", scenario)
    assert (done.returncode, r"Zo\xeb's model" in done.stdout) == (0, True), done.stderr
