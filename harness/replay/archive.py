"""A bundle's files, and unpacking one that anybody may have made."""

import hashlib
import json
import shutil
import stat
import tempfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from harness.errors import MachineError, UsageError
from harness.record.format import require_readable

BUNDLE_FORMAT = 1
INDEX, SCENARIO, PATCH, OWN_FILES = "bundle.json", "scenario.yaml", "vllm.patch", "files"
_MOST_FILES, _MOST_BYTES = 10_000, 1 << 30
# Python inflates the other methods without a bound.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)
_CLASH = (FileExistsError, NotADirectoryError, IsADirectoryError)


def unpack(file: Path, parent: Path) -> Path:
    """Into a folder under `parent` that is named after the content."""
    try:
        with file.open("rb") as stream, zipfile.ZipFile(stream) as archive:
            members = _checked(archive, file)
            stream.seek(0)
            folder = parent / hashlib.file_digest(stream, "sha256").hexdigest()[:16]
            parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=parent) as scratch:
                for member in members:
                    _extract(archive, member, Path(scratch, "bundle", member.filename))
                shutil.rmtree(folder, ignore_errors=True)  # someone may have changed it since
                Path(scratch, "bundle").rename(folder)
    except (*_DAMAGE, *_CLASH) as error:
        raise UsageError(f"{file} is a damaged bundle: {error}") from None
    except OSError as error:
        raise MachineError(f"cannot unpack {file}: {error}") from None
    return folder


def index_for(scenario: str) -> str:
    return json.dumps({"format": BUNDLE_FORMAT, "scenario": _digest(scenario.encode())}) + "\n"


def is_edited(folder: Path) -> bool:
    packed = json.loads((folder / INDEX).read_bytes()).get("scenario")
    return packed not in (None, _digest((folder / SCENARIO).read_bytes()))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def check_format(folder: Path) -> None:
    index = json.loads((folder / INDEX).read_bytes())
    require_readable("this bundle", index["format"], BUNDLE_FORMAT)


def _checked(archive: zipfile.ZipFile, file: Path) -> list[zipfile.ZipInfo]:
    members = [member for member in archive.infolist() if not member.is_dir()]
    if len(members) > _MOST_FILES or sum(member.file_size for member in members) > _MOST_BYTES:
        raise UsageError(f"{file} holds over {_MOST_FILES:,} files or 1 GiB, which no bundle does")
    for member in members:
        path, kind = PurePosixPath(member.filename), stat.S_IFMT(member.external_attr >> 16)
        flaws = {
            "leads out of its folder": path.is_absolute() or ".." in path.parts,
            "is a link or a device": kind not in (0, stat.S_IFREG),
            "is packed by an unusual method": member.compress_type not in _METHODS,
        }
        for flaw in filter(flaws.get, flaws):
            raise UsageError(f"{file} is not unpacked: {member.filename!r} {flaw}")
    if INDEX not in archive.namelist():
        raise UsageError(f"{file} is no bundle: it has no {INDEX}")
    return members


def _extract(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with archive.open(member) as source, path.open("xb") as copy:
        shutil.copyfileobj(source, copy)
    if member.external_attr >> 16 & stat.S_IXUSR:
        path.chmod(0o755)
