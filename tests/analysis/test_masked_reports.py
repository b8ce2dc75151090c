"""Secrets in a bisection's command, in a URL's user part, and in a diagnosed log."""

import json
from pathlib import Path

import pytest

from fixtures import logs
from fixtures.nights import Try, record
from harness import diagnose
from harness.cli.main import main
from harness.core.recording.secrets import secrets_in
from harness.search import command as command_module
from harness.search.command import CommandSubject
from harness.search.trial import Bug, Trial, TrialResult
from tests import support

TOKEN = "hf_Zq01" + "a" * 30
SEARCH = ("--no-install", "--versions", "a,b")


@pytest.mark.parametrize(
    ("command", "title"),
    [
        (f"HF_TOKEN={TOKEN} ./check", "HF_TOKEN=[masked] ./check"),
        ("export API_KEY=Zq02inline; ./check", "export API_KEY=[masked]; ./check"),
        ("API_KEY=Zq3 ./check", "API_KEY=[masked] ./check"),
        ('x -H "Authorization: Bearer Zq04abc"', 'x -H "Authorization: Bearer [masked]"'),
        ("x --api-key Zq05aaaa Zq06bbbb; y", "x --api-key [masked] [masked]; y"),
        ("x --password 'Zq07 two' && y", "x --password '[masked]' && y"),
        ("API_KEY=Zq08inline echo 'open", "API_KEY=[masked] echo 'open"),
        ('API_KEY=$KEY x --api-key "${KEY}" --hf-token "$(cat file)"', None),
        ("python check.py --max-tokens 4096 || exit 1", None),
    ],
)
def test_a_commands_title(command, title, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # it holds the command, and variables are searched
    assert CommandSubject(command, installs=False).title == (title or command)


@pytest.mark.slow
def test_a_commands_secret_is_in_no_file_name_or_message(bisect):
    command = "API_KEY=Zq02inline; echo got $API_KEY; test $VLLM_HARNESS_TARGET = a"
    found = bisect("--run", command, *SEARCH)
    assert (found.first_bad, "got [masked]" in found.markdown) == ("b", True)
    files = [path for path in Path(found.journal).parent.rglob("*") if path.is_file()]
    assert "Zq02" not in "".join([repr(found), *(f"{f}{f.read_text()}" for f in files)])


def test_a_journal_from_before_commands_were_masked_is_resumed(bisect, monkeypatch):
    def prepare(_, name, settings, _loads):
        (recording := settings.results / name).mkdir(parents=True, exist_ok=True)
        bug = Bug("boom", ["got Zq02inline"]) if name == "b" else None
        result = TrialResult.REPRODUCED if bug else TrialResult.CLEAN
        return lambda _: Trial(name, result, recording=str(recording), bug=bug)

    monkeypatch.setattr(CommandSubject, "prepare", prepare)
    with monkeypatch.context() as earlier:
        earlier.setattr(command_module, "_secrets_of", lambda _: set())
        old = bisect("--run", "API_KEY=Zq02inline x", *SEARCH)
    assert "Zq02inline" in old.journal
    new = bisect("--run", "API_KEY=Zq02inline x", *SEARCH)
    assert (new.runs, "Nothing was run now" in new.markdown) == (old.runs, True)
    assert "Zq02" not in repr(new)
    entries = map(json.loads, Path(new.journal).read_text().splitlines())
    assert {Path(x["recording"]).is_dir() for x in entries if x["kind"] == "trial"} == {True}


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("https://Zq15dsnkey@localhost/1", "Zq15dsnkey"),
        ("https://publickey@localhost:9000/42", "publickey"),
        ("https://a1b2c3d4e5@localhost/simple", "a1b2c3d4e5"),
        ("git@localhost:team/repo.git", None),
        ("ssh://git@localhost/1", None),
        ("git+https://git@localhost/team/repo", None),
        ("ssh://ec2-user@localhost", None),
        ("https://alice1985@localhost/team/repo", None),
    ],
)
def test_a_key_that_is_a_urls_user(url, key):
    assert secrets_in({"ADDRESS": url}) == ({key} if key else set())


def served(folder, *texts):
    lines = [*logs.started(), *logs.logged(logs.worker(1), 9, *texts, level="ERROR"), logs.ANSWERED]
    (folder / "server.log").write_bytes(support.as_bytes(lines))
    return str(folder / "server.log"), support.diagnose(lines)


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_diagnosis_has_no_token_and_the_same_signature(tmp_path, capsys, options):
    log, unmasked = served(tmp_path, *logs.traceback(f"ValueError: bad token {TOKEN}"))
    record(tmp_path / "case", "0.36.0", Try(error=f"ValueError: bad token {TOKEN}"))
    for name in (log, str(tmp_path / "case")):
        assert main(["diagnose", name, *options]) == 1
        printed = capsys.readouterr().out
        assert ("Zq01" in printed, "bad token [masked]" in printed) == (False, True)
    main(["diagnose", log, "--json"])
    cause = json.loads(capsys.readouterr().out)["root_cause"]
    assert cause["signature"] == unmasked.root_cause.signature


@pytest.mark.parametrize(
    "line",
    [
        f"The hub refused {TOKEN} for 3 files",
        "No tier at redis://:Zq01pass@localhost:1/0",
        "No login with password='Zq01 and more' here",
        "Refused {'Authorization': 'Bearer Zq01abcdef'}",
        "Z" * 295 + f"/{TOKEN}/and/so/on",
    ],
    ids=lambda line: line[:12],
)
def test_the_printed_rule_has_no_secret_and_excuses_the_real_line(tmp_path, capsys, line):
    log, _ = served(tmp_path, line)
    assert main(["diagnose", log, "--strict"]) == 1
    text = capsys.readouterr().out
    assert "Zq01" not in text
    (rules := tmp_path / "rules.toml").write_text(text[text.index("[[rule]]") :])
    assert diagnose(log, rules=rules, strict=True).passed
    assert not diagnose(served(tmp_path, "Something else")[0], rules=rules, strict=True).passed


@pytest.mark.parametrize("words", ["--api-key is required", "get(token=hf_token) got token=5012"])
def test_words_about_a_secret_stay(tmp_path, words):
    log, _ = served(tmp_path, *logs.traceback(f"ValueError: {words}"))
    assert words in diagnose(log).root_cause.message
