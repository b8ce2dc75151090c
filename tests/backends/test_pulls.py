"""What is said of a pull, given the engine's updates."""

from types import SimpleNamespace

import pytest

from harness.backends.docker import images
from harness.core.errors import UnavailableError
from harness.core.waiting import Wait

BEGIN = {"status": "Pulling from a/b", "id": "nightly"}


def pull(*updates):
    api = SimpleNamespace(pull=lambda *_, **__: updates)
    images._pull(SimpleNamespace(api=api), "a/b:nightly")


def test_nothing_is_said_of_an_image_that_is_up_to_date_or_does_not_exist(capsys):
    pull(BEGIN, {"status": "Already exists", "id": "1"}, {"status": "Status: Image is up to date"})
    with pytest.raises(UnavailableError):
        pull({"error": "manifest unknown"})
    assert capsys.readouterr().err == ""


def test_a_pull_counts_its_bytes_and_then_unpacks(capsys, monkeypatch):
    steps = []
    monkeypatch.setattr(Wait, "update", lambda _, *words: steps.append(words))
    counts = {"current": 1 << 20, "total": 3 << 20}
    pull(
        BEGIN,
        *({"status": "Downloading", "id": layer, "progressDetail": counts} for layer in "12"),
        *({"status": "Download complete", "id": layer} for layer in "12"),
    )
    assert capsys.readouterr().err == "Pulling a/b:nightly\n"
    assert steps[-2:] == [("downloading a/b:nightly", "4 of 6 MiB"), ("unpacking a/b:nightly",)]
