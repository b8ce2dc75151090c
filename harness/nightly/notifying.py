"""Sending a night's changes of state through Apprise. The URL is a secret, and is never shown."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

from filelock import FileLock
from pydantic import AwareDatetime, BaseModel

from harness.core.errors import UsageError
from harness.core.recording.format import write_atomically
from harness.core.text import counted, printable, progress, shorten
from harness.nightly.conditions import Condition, differences_from
from harness.nightly.formats.summary import Sentence, context, title
from harness.nightly.night_report import NightReport, report_of, run_problems

if TYPE_CHECKING:
    from apprise import Apprise

# By this name, it never reaches vLLM, and is masked if a load's command prints it.
VARIABLE = "VLLM_HARNESS_WEBHOOK_URL"
_FILE = "notified.json"
_MOST_CHARACTERS, _LONGEST_TEXT = 2500, 250  # one of Slack's blocks holds 3,000
# Each could begin a mention or a link, or end the code span. A plain webhook escapes nothing.
_LOOKALIKES = str.maketrans(
    "<>@`",
    "\N{FULLWIDTH LESS-THAN SIGN}\N{FULLWIDTH GREATER-THAN SIGN}\N{FULLWIDTH COMMERCIAL AT}'",
)


class _Told(BaseModel):
    """What the messages so far have said, as it is kept in the results."""

    night: AwareDatetime | None = None  # the start of the newest that they cover
    conditions: list[Condition] = []
    undelivered: list[str] = []  # the newest first


class _Record:
    """The locked file of what was told. Its errors, as of a full disk, stop no message."""

    def __init__(self, file: Path) -> None:
        self.error: OSError | None = None
        self._file, self._lock = file, FileLock(file.with_name(f".{file.name}.lock"))

    def __enter__(self) -> Self:
        with self._noting_errors():
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def read(self) -> _Told | None:
        try:
            with self._noting_errors(), suppress(FileNotFoundError):
                return _Told.model_validate_json(self._file.read_bytes())
        except ValueError:
            damaged = f"{self._file} is damaged, so the changes are those since last night"
            progress(damaged, logging.WARNING)
        return None

    def write(self, told: _Told) -> None:
        with self._noting_errors():
            write_atomically(self._file, told.model_dump_json(indent=2))

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error


class Notifier:
    """Tells one address what has changed since its last message."""

    def __init__(self, url: str) -> None:
        try:
            import apprise
        except ImportError:
            raise UsageError(
                f"{VARIABLE} is set, and needs Apprise: install the harness with its `notify` "
                "extra, or run `pip install apprise`"
            ) from None
        # Their messages quote the URL. Apprise's warnings are only searched for an HTTP status.
        for logger in map(logging.getLogger, ("apprise", "urllib3")):
            logger.setLevel(logging.WARNING)
            logger.propagate = False
        # Without its pool of threads, which a fork would break. Its sockets have timeouts.
        # A redirect turns the POST into a GET, whose success would pass for a delivery.
        asset = apprise.AppriseAsset(async_mode=False, service_timeout=0, http_redirects=False)
        self._apprise: Apprise = apprise.Apprise(asset=asset)
        is_valid = False
        with suppress(Exception):  # whatever a service's parser raises would quote it too
            is_valid = len(url.split()) == 1 and self._apprise.add(url) and len(self._apprise) == 1
        if not is_valid:
            raise UsageError(
                f"{VARIABLE} must hold one URL that Apprise knows, such as Slack's "
                "https://hooks.slack.com/services/…, or jsons://HOST/PATH for a webhook over HTTPS"
            )

    @classmethod
    def from_environment(cls) -> Self | None:
        """Takes the URL out of the environment, so that no program started later inherits it."""
        url = os.environ.pop(VARIABLE, "").strip()
        return cls(url) if url else None

    def tell(self, report: NightReport, results: Path, is_shard: bool = False) -> None:
        """Sends the changes, if there are any. A failure becomes one of the report's warnings."""
        with _Record(results / _FILE) as record:
            trouble = self._tell(report, record, is_shard)
        lost = f"The record of messages cannot be kept: {record.error}" if record.error else None
        for warning in filter(None, (trouble, lost)):
            progress(warning, logging.WARNING)
            report.warnings.append(warning)

    def _tell(self, report: NightReport, record: _Record, is_shard: bool) -> str | None:
        told = record.read()
        if is_shard and any(run_problems(report.tonight)):
            progress("No message is sent before all shards have ended")
            # If last night's never did, waiting any longer would hide that for ever.
            before = _night_before(report)
            if not before or (told and told.night and told.night >= before.tonight.started):
                return None
            report = before
        told = told or _assumed_before(report)
        started = report.tonight.started if report.tonight.runs else told.night
        if started and told.night and started < told.night:
            progress("No message is sent for a night before the last one that was reported")
            return None
        conditions, sentences = differences_from(told.conditions, report)
        lines = list(map(_text, sentences))
        day = report.tonight.day if report.tonight.runs else "a night without a run"
        waiting = [*(f"From {day}: {line}" for line in lines), *told.undelivered]
        # Before it is sent, so that a job that is killed meanwhile loses nothing.
        after = _Told(night=started, conditions=conditions, undelivered=waiting)
        record.write(after)
        if not waiting:
            return None
        if cause := self._send(report, [*lines, *told.undelivered]):
            changes = counted(len(waiting), "change")
            return (
                f"The message with {changes} was not delivered ({cause}). The next report retries"
            )
        progress(f"Sent a message with {counted(len(waiting), 'change')}")
        record.write(after.model_copy(update={"undelivered": []}))
        return None

    def _send(self, report: NightReport, lines: list[str]) -> str | None:
        """Returns why the message did not arrive, in words that hold nothing of the URL."""
        shown = list(lines)
        while shown[1:] and sum(map(len, shown)) > _MOST_CHARACTERS:
            shown.pop()
        if left_out := len(lines) - len(shown):
            shown.append(f"{counted(left_out, 'more change')}; see the report")
        try:
            result = self._apprise.notify(
                "\n".join(filter(None, [*shown, _text(context(report)), _job_url()])),
                f"vLLM nightly. {title(report)}",
                notify_type="failure" if report.exit_code else "success",
                body_format="text",
            )
        except Exception as error:
            return type(error).__name__
        if result:
            return None
        status = re.search(r"error=(\d{3})\b", " ".join(log.message for log in result.logs()))
        return f"HTTP {status[1]}" if status else "the service did not answer, or refused it"


def _night_before(report: NightReport) -> NightReport | None:
    nights = report.history.nights
    return report_of(nights[-1], nights[:-1], max_slowdown=report.max_slowdown) if nights else None


def _assumed_before(report: NightReport) -> _Told:
    """Without a record of messages, what was wrong last night is no news."""
    before = _night_before(report)
    return _Told(conditions=differences_from([], before)[0] if before else [])


def _text(sentence: Sentence) -> str:
    return "".join(word if isinstance(word, str) else _quoted(word.text) for word in sentence)


def _quoted(text: str) -> str:
    line = " ".join(printable(text).split())
    return f"`{shorten(line, _LONGEST_TEXT).translate(_LOOKALIKES)}`"


def _job_url() -> str | None:
    """Returns the address of the CI job, which has the page."""
    with suppress(KeyError):
        template = "{GITHUB_SERVER_URL}/{GITHUB_REPOSITORY}/actions/runs/{GITHUB_RUN_ID}"
        return template.format_map(os.environ)
    return os.environ.get("BUILDKITE_BUILD_URL")
