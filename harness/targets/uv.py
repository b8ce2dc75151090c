"""Running uv, with the index settings that the user already has for pip."""

import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from uv import find_uv_bin

from harness.core.cache import cache_folder
from harness.core.debug import debug_command
from harness.core.errors import MachineError, UnavailableError
from harness.core.lifetime import end_with_parent
from harness.core.recording.secrets import Masker, secrets_in
from harness.core.text import progress
from harness.core.waiting import Wait

_SAME_IN_PIP = {
    "UV_DEFAULT_INDEX": "PIP_INDEX_URL",
    "UV_EXTRA_INDEX_URL": "PIP_EXTRA_INDEX_URL",
    "UV_FIND_LINKS": "PIP_FIND_LINKS",
}
_INDEX_VARIABLES = {*_SAME_IN_PIP, "UV_INDEX", "UV_INDEX_URL"}
_WORTH_SHOWING = re.compile(
    r"Downloading .*(?:\d{3}\.\dM|G)iB|Resolved|Prepared|Installed|Bytecode"
)
_OF_THE_PACKAGE = re.compile(
    r"No solution found|Failed to build|doesn't have a source distribution"
    r"|invalid value \S+ for '--torch-backend"  # a CUDA that is newer than this uv
)
_OF_THE_MACHINE = re.compile(r"No space left|Failed to fetch|401 Unauthorized|403 Forbidden")


def own_download_cache() -> Path | None:
    """Returns the uv cache that the harness may clean, or None if the user has named one."""
    return None if "UV_CACHE_DIR" in os.environ else cache_folder() / "downloads"


def run_uv(
    doing: str, *arguments: str | Path, only_index: str | None = None, **variables: str
) -> None:
    """Runs uv and shows its progress. Raises UnavailableError if no package fits."""
    env = _environment(os.environ) | variables
    if downloads := own_download_cache():
        env["UV_CACHE_DIR"] = str(downloads)
    if only_index:
        env = {name: value for name, value in env.items() if name not in _INDEX_VARIABLES}
        arguments += ("--no-config", "--default-index", only_index)
    masker = Masker(secrets_in(env))
    lines: list[str] = []
    debug_command(["uv", *arguments])
    with (
        Wait(f"waiting for uv to {masker.text(doing)}"),
        subprocess.Popen(
            [find_uv_bin(), "--color", "never", *arguments],
            env=env,
            cwd="/",  # the project's own uv settings and constraints are not the target's
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            preexec_fn=end_with_parent,
        ) as process,
    ):
        try:
            for line in process.stderr or ():
                text = masker.text(line.strip())
                if _WORTH_SHOWING.match(text):
                    progress(f"  {text}")
                elif not text.startswith(("warning:", "Using ", "Download")):
                    lines.append(text)
        except BaseException:
            process.kill()
            raise
    if process.returncode != 0:
        said = " ".join(lines)
        cause = " ".join(lines if len(lines) <= 12 else [*lines[:4], "…", *lines[-8:]])
        is_unavailable = _OF_THE_PACKAGE.search(said) and not _OF_THE_MACHINE.search(said)
        raise (UnavailableError if is_unavailable else MachineError)(f"could not {doing}: {cause}")


def _environment(inherited: Mapping[str, str]) -> dict[str, str]:
    env = {k: v for k, v in inherited.items() if k not in ("VIRTUAL_ENV", "PYTHONPYCACHEPREFIX")}
    for for_uv, for_pip in _SAME_IN_PIP.items():
        is_set = for_uv in env or (for_uv == "UV_DEFAULT_INDEX" and "UV_INDEX_URL" in env)
        if not is_set and (values := env.get(for_pip, "").split()):
            env[for_uv] = ("," if for_uv == "UV_FIND_LINKS" else " ").join(values)
    return env
