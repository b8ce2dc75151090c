"""vLLM's source releases: from the package index into the cache."""

import re
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

from packaging.version import InvalidVersion, Version
from pypi_simple import DistributionPackage, PyPISimple

from harness.core import cache
from harness.core.errors import MachineError
from harness.core.recording.secrets import Masker, secrets_in
from harness.targets.index import index_url

_TIMEOUT = 60
# No name begins with a dot, so no path leads out of the folder.
_KEPT = re.compile(r"PKG-INFO|vllm/(?:\w[\w-]*/)*\w+\.py")
# Most of vLLM's code, and none of what the harness reads.
_LEFT_OUT = re.compile(
    r"/(?:models|third_party|benchmarks|experts|configs|processors|\w*parsers?|lora|reasoning"
    r"|multimodal|mamba|fla|kv_transfer|ec_transfer|kv_offload|rotary_embedding|attention/ops)/"
    r"|/kernels/(?!linear/__init__)"
)


class Index:
    """The source releases of vLLM on the package index."""

    def __init__(self) -> None:
        url = index_url()
        self._client, self._masker = PyPISimple(url), Masker(secrets_in({"index": url}))
        try:
            files = self._client.get_project_page("vllm", timeout=_TIMEOUT).packages
        except Exception as error:  # those of HTTP, of two page formats and of their validation
            raise MachineError(self._masker.text(f"cannot list vllm on {url}: {error}")) from error
        self.sdists: dict[Version, DistributionPackage | None] = {}  # some have only wheels
        for file in sorted(files, key=lambda file: file.package_type == "sdist"):
            with suppress(InvalidVersion):
                is_source = file.package_type == "sdist"
                self.sdists[Version(file.version or "")] = file if is_source else None

    def folder(self, version: Version) -> Path:
        """Downloads and unpacks a release once, and returns its folder."""
        if not (sdist := self.sdists.get(version)):
            raise MachineError(f"the package index has no source release of vLLM {version}")
        key = cache.digest([sdist.digests, _KEPT.pattern, _LEFT_OUT.pattern])
        entry = cache.entry_path("sources", f"vllm-{version}-{key}")
        try:
            return cache.build_once(entry, lambda folder: self._unpack(sdist, folder))
        except Exception as error:  # those of HTTP, of a wrong or missing hash, and of archives
            message = self._masker.text(f"cannot fetch {sdist.filename}: {error}")
            raise MachineError(message) from error

    def _unpack(self, sdist: DistributionPackage, folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            download = Path(scratch, "sdist")
            self._client.download_package(sdist, download, verify=True, timeout=_TIMEOUT)
            with tarfile.open(download) as archive:
                for member in archive:
                    path = member.name.partition("/")[2]
                    is_kept = _KEPT.fullmatch(path) and not _LEFT_OUT.search(path)
                    if is_kept and member.isfile() and (content := archive.extractfile(member)):
                        (folder / path).parent.mkdir(parents=True, exist_ok=True)
                        (folder / path).write_bytes(content.read())
