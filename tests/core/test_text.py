"""Decoding, and the `harness` logger."""

import logging
import sys
from logging.handlers import BufferingHandler

import pytest

from harness.core.text import as_utf8, logger, progress, read_text
from tests.support import execute


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
)
def test_a_file_and_a_stream_are_decoded_alike(tmp_path, encoding):
    text = "model: é😀\n"
    (tmp_path / "file").write_bytes(content := text.encode(encoding))
    assert read_text(tmp_path / "file", "scenario", 1) == text
    assert b"".join(as_utf8(bytes([byte]) for byte in content)) == text.encode()


@pytest.mark.parametrize("content", [b"", b"caf\xe9\r\n", bytes(8) + b"rotated\n"])
def test_other_bytes_pass_unchanged(content):
    assert b"".join(as_utf8([content])) == content


def test_progress_is_printed_once_and_is_not_in_pytests_log(capsys, caplog):
    caplog.set_level(logging.DEBUG)
    progress("100%s \x1b[31mred\x07")
    assert (capsys.readouterr().err, caplog.records) == ("100%s red\\x07\n", [])


def test_a_handler_takes_the_place_of_stderr(capsys, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [handler := BufferingHandler(10)])
    progress("bell\x07")
    assert [record.getMessage() for record in handler.buffer] == ["bell\\x07"]
    assert capsys.readouterr().err == ""


def test_a_level_that_is_set_before_the_import_holds():
    program = (
        "import logging; logging.basicConfig(); logging.getLogger('harness').setLevel('WARNING');"
        "from harness.core.text import progress; progress('a'); progress('b', logging.WARNING)"
    )
    assert execute(sys.executable, "-c", program).stderr == "b\n"
