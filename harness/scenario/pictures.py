"""Pictures for requests, as data URLs, so that the server needs no network and no mount."""

import base64
import struct
import zlib
from functools import cache
from pathlib import Path

from harness.errors import UsageError

_MOST_BYTES = 20 << 20
_FORMATS = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}
_SIDE = 224
_Colour = tuple[int, int, int]
RED_ON_WHITE = ((220, 20, 20), (255, 255, 255))
GREEN_ON_BLACK = ((20, 200, 20), (0, 0, 0))


def picture_url(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            content = stream.read(_MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {file}: {getattr(error, 'strerror', error)}") from error
    if len(content) > _MOST_BYTES:
        raise UsageError(f"{file} is larger than {_MOST_BYTES >> 20} MiB; use a smaller picture")
    for start, name in _FORMATS.items():
        if content.startswith(start):
            return _url(name, content)
    raise UsageError(f"{file} is not a PNG, JPEG, GIF or WebP picture")


@cache
def disc_url(disc: _Colour, ground: _Colour) -> str:
    def pixel(x: int, y: int) -> bytes:
        return bytes(disc if abs(complex(x, y) - complex(_SIDE, _SIDE) / 2) < _SIDE / 3 else ground)

    rows = b"".join(b"\0" + b"".join(pixel(x, y) for x in range(_SIDE)) for y in range(_SIDE))
    header = struct.pack(">IIBBBBB", _SIDE, _SIDE, 8, 2, 0, 0, 0)  # eight bits each of R, G and B
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return _url("png", b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def _url(name: str, content: bytes) -> str:
    return f"data:image/{name};base64,{base64.b64encode(content).decode()}"
