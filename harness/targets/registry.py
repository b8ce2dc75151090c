"""Asking a registry which digest a tag has now, which neither Apptainer nor Enroot will tell."""

import base64
import hashlib
import json
import netrc
import os
import re
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import urlencode, urlsplit

from docker import auth
from docker.errors import DockerException

from harness.core.debug import debug
from harness.core.errors import MachineError, UnavailableError, UsageError

_HUB = "registry-1.docker.io"
_NAME = re.compile(
    r"(?P<repository>\w[\w.-]*(?::\d+(?=/))?(?:/[\w.-]+)*)"
    r"(?::(?P<tag>\w[\w.-]*))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json, "
    "application/vnd.docker.distribution.manifest.v2+json"
)
_PLAIN_HTTP = ("APPTAINER_NOHTTPS", "APPTAINER_NO_HTTPS", "ENROOT_ALLOW_HTTP")
_PATIENCE = 60


class Unreachable(MachineError):
    """The registry gave no answer about the image."""


class Reference(NamedTuple):
    """An image's name, taken apart as Docker does."""

    repository: str  # as it was written
    host: str
    path: str
    tag: str
    digest: str | None

    @classmethod
    def of(cls, name: str) -> Self:
        if not (found := _NAME.fullmatch(name)):
            form = "registry.example.com/vllm:1.2, or the path of a .sif or .sqsh file"
            raise UsageError(f"{name!r} is no image; write it like {form}")
        host, slash, path = found["repository"].partition("/")
        if not (slash and re.search(r"[.:]|^localhost$", host)):
            host, path = _HUB, found["repository"]
        if host in (_HUB, "docker.io", "index.docker.io"):
            host, path = _HUB, path if "/" in path else f"library/{path}"
        return cls(found["repository"], host, path, found["tag"] or "latest", found["digest"])


def pinned(name: str) -> str:
    """Returns REPOSITORY@DIGEST. Raises UnavailableError if the registry has no such tag."""
    image = Reference.of(name)
    try:
        return f"{image.repository}@{image.digest or _digest_of(image)}"
    except urllib.error.HTTPError as error:
        if error.code == 404:
            raise UnavailableError(f"there is no image {name}") from error
        if error.code in (401, 403):
            fix = "check its name, and log in as for `docker`, `apptainer` or `enroot`"
            raise MachineError(f"{image.host} denies access to {name}; {fix}") from error
        raise Unreachable(f"cannot look up {name} at {image.host}: {error}") from error
    except (OSError, ValueError, KeyError) as error:
        raise Unreachable(f"cannot look up {name} at {image.host}: {error}") from error


def login_for(host: str) -> tuple[str, str] | None:
    """Finds a user and password where Apptainer, Docker or Enroot keep them."""
    env = os.environ
    if password := env.get("APPTAINER_DOCKER_PASSWORD"):
        return env.get("APPTAINER_DOCKER_USERNAME", ""), password
    own = Path(env.get("APPTAINER_CONFIGDIR", "~/.apptainer"), "docker-config.json").expanduser()
    for file in (str(own), None) if own.is_file() else (None,):
        try:
            entry = auth.load_config(file).resolve_authconfig(None if host == _HUB else host)
        except DockerException as error:
            raise MachineError(f"{error}; check the helper in Docker's config.json") from error
        entry = {key.lower(): value for key, value in (entry or {}).items()}
        if entry.get("password"):
            return entry["username"], entry["password"]
    folder = env.get("ENROOT_CONFIG_PATH") or f"{env.get('XDG_CONFIG_HOME', '~/.config')}/enroot"
    with suppress(OSError, netrc.NetrcParseError):
        found = netrc.netrc(os.path.expanduser(f"{folder}/.credentials")).authenticators(host)
        return (found[0], os.path.expandvars(found[2] or "")) if found else None
    return None


def _digest_of(image: Reference) -> str:
    is_plain = any(os.environ.get(name, "")[:1].lower() in ("1", "t", "y") for name in _PLAIN_HTTP)
    url = f"{'http' if is_plain else 'https'}://{image.host}/v2/{image.path}/manifests/{image.tag}"
    authorization = None
    try:
        digest = _get(url, None, "HEAD")[0]  # which Docker Hub does not count as a pull
    except urllib.error.HTTPError as error:
        if error.code != 401:
            raise
        authorization = _answer(error.headers.get("WWW-Authenticate", ""), image, is_plain)
        digest = _get(url, authorization, "HEAD")[0]
    if re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
        return digest
    return f"sha256:{hashlib.sha256(_get(url, authorization)[1]).hexdigest()}"


def _answer(challenge: str, image: Reference, is_plain: bool) -> str | None:
    """Returns the header that a registry asks for: the login, or a token that it buys."""
    login = login_for(image.host)
    basic = f"Basic {base64.b64encode(':'.join(login).encode()).decode()}" if login else None
    scheme, _, rest = challenge.partition(" ")
    if scheme.lower() != "bearer":
        return basic
    asked = urllib.request.parse_keqv_list(urllib.request.parse_http_list(rest))
    realm = asked.pop("realm")
    if urlsplit(realm).scheme not in ("https", "http" if is_plain else "https"):
        raise ValueError(f"it wants the login sent to {realm}, without HTTPS")
    query = {"service": asked.get("service", ""), "scope": f"repository:{image.path}:pull"}
    answer = json.loads(_get(f"{realm}{'&' if '?' in realm else '?'}{urlencode(query)}", basic)[1])
    return f"Bearer {answer.get('token') or answer['access_token']}"


def _get(url: str, authorization: str | None, method: str = "GET") -> tuple[str, bytes]:
    debug(f"{method} {url}")
    request = urllib.request.Request(url, headers={"Accept": _MANIFESTS}, method=method)
    if authorization:
        request.add_unredirected_header("Authorization", authorization)
    with urllib.request.urlopen(request, timeout=_PATIENCE) as response:
        return response.headers.get("Docker-Content-Digest", ""), response.read()
