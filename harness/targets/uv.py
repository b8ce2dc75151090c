"""Running uv, with the index settings that the user already has for pip."""

import os
import subprocess
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from uv import find_uv_bin

from harness.errors import MachineError, UnavailableError
from harness.record.secrets import Masker, secrets_in
from harness.text import progress

_SAME_IN_PIP = {
    "UV_DEFAULT_INDEX": "PIP_INDEX_URL",
    "UV_EXTRA_INDEX_URL": "PIP_EXTRA_INDEX_URL",
    "UV_FIND_LINKS": "PIP_FIND_LINKS",
}
_INDEX_VARIABLES = {*_SAME_IN_PIP, "UV_INDEX", "UV_INDEX_URL"}


def run_uv(doing: str, *arguments: str | Path, only_index: str | None = None) -> None:
    """Shows uv's progress. Raises UnavailableError if no package fits."""
    env = _environment(os.environ)
    if only_index:
        env = {name: value for name, value in env.items() if name not in _INDEX_VARIABLES}
        arguments += ("--no-config", "--default-index", only_index)
    masker = Masker(secrets_in(env))
    recent: deque[str] = deque(maxlen=12)
    with subprocess.Popen(
        [find_uv_bin(), "--color", "never", *arguments],
        env=env,
        cwd="/",  # the project's own uv settings and constraints are not the target's
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as process:
        try:
            for line in process.stderr or ():
                recent.append(masker.text(line.strip()))
                if line.startswith(("Download", "Resolved", "Prepared", "Installed", "Bytecode")):
                    progress(f"  {recent[-1]}")
        except BaseException:
            process.kill()
            raise
    if process.returncode != 0:
        cause = " ".join(recent)
        failure = UnavailableError if "No solution found" in cause else MachineError
        raise failure(f"could not {doing}: {cause}")


def _environment(inherited: Mapping[str, str]) -> dict[str, str]:
    env = {k: v for k, v in inherited.items() if k not in ("VIRTUAL_ENV", "PYTHONPYCACHEPREFIX")}
    for for_uv, for_pip in _SAME_IN_PIP.items():
        is_set = for_uv in env or (for_uv == "UV_DEFAULT_INDEX" and "UV_INDEX_URL" in env)
        if not is_set and (values := env.get(for_pip, "").split()):
            env[for_uv] = ("," if for_uv == "UV_FIND_LINKS" else " ").join(values)
    return env
