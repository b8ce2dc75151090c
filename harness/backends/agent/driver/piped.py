"""Runs a command, and passes its output and its exit code on.

The output goes through a pipe, since `> /dev/stderr` cannot open the supervisor's socket.
"""

import os
import select
import subprocess
import sys
import time

_LAST_WORDS = 0.5
_CANNOT_RUN = 126  # as a shell says it


def main() -> None:
    reader, writer = os.pipe()
    try:
        command = subprocess.Popen(sys.argv[1:], stdout=writer, stderr=writer)
    except OSError as error:
        print(f"{sys.argv[1]} does not run: {error.strerror}")
        sys.exit(_CANNOT_RUN)
    os.close(writer)
    deadline = None  # what it leaves running may hold the pipe open for ever
    while deadline is None or time.monotonic() < deadline:
        if select.select([reader], [], [], 0.1)[0]:
            if not (data := os.read(reader, 1 << 16)):
                break
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        if deadline is None and command.poll() is not None:
            deadline = time.monotonic() + _LAST_WORDS
    code = command.wait()
    sys.exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main()
