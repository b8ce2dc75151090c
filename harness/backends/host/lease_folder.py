"""Where the host's leases are, also as seen from inside a job container."""

import os
from functools import cache
from pathlib import Path

from harness.backends.docker.job_container import own_container_id

_DEFAULT = "/tmp/vllm-harness-leases"


def lease_folder_on_host() -> Path:
    return Path(os.environ.get("VLLM_HARNESS_LEASES") or _DEFAULT).absolute()


def lease_folder() -> Path:
    folder = lease_folder_on_host()
    return _through_the_engine(folder) if own_container_id() else folder


@cache
def _through_the_engine(folder: Path) -> Path:
    from harness.backends.docker.host_access import open_on_host  # the SDK is slow to import

    return open_on_host(folder) or folder
