"""Which release `latest` is, and which it was when the package index last answered."""

from contextlib import suppress

from harness import cache
from harness.errors import MachineError
from harness.record.format import write_atomically
from harness.targets.wheels import newest_version
from harness.text import progress


def latest_release(may_be_stale: bool) -> str:
    record = cache.entry_path("versions", "latest")
    can_do_without = may_be_stale and record.is_file()
    try:
        version = newest_version(UV_HTTP_RETRIES="1") if can_do_without else newest_version()
    except MachineError as error:
        if not can_do_without:
            raise
        version = record.read_text()
        progress(f"Using vLLM {version}, the latest when the index last answered ({error})")
        return version
    with suppress(OSError):  # a cache may be read-only
        record.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(record, version)
    return version
