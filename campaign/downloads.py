"""Accidents of downloads. The next run must then fetch the whole file, and pass."""

import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from campaign.runner import Runner
from fixtures.bundles import image_archive, publish_wheel
from fixtures.hub import Hub
from fixtures.index import IndexHandler
from fixtures.registry import registry_of, write_credential_helper


class _Line:
    """Between the harness and a server. Until it is mended, it passes on half of one file."""

    def __init__(self, part_of_path: str, stalls: bool = False) -> None:
        self.is_cut, self.is_mended = threading.Event(), threading.Event()
        self._part_of_path, self._stalls = part_of_path, stalls

    def serve(self, runner: Runner, handler: type[BaseHTTPRequestHandler], **keys: Any) -> str:
        line = self

        class Handler(handler):  # type: ignore[valid-type, misc]
            def end_headers(self) -> None:
                super().end_headers()
                is_wanted = self.command == "GET" and line._part_of_path in self.path
                if is_wanted and not line.is_mended.is_set():
                    self.wfile.write = partial(line._cut, self.connection)

        server = runner.enter_context(
            ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, **keys))
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        runner.callback(server.shutdown)
        runner.callback(self.is_mended.set)
        runner.mend = self.is_mended.set
        return f"127.0.0.1:{server.server_port}"

    def _cut(self, connection: Any, data: bytes) -> None:
        connection.sendall(data[: len(data) // 2])
        self.is_cut.set()
        if self._stalls:
            self.is_mended.wait()


def _serve_wheel(runner: Runner, line: _Line) -> None:
    runner.target = "c" * 40
    publish_wheel(runner.folder / "site" / runner.target / "cpu", "vllm", "0.32.0+cpu")
    address = line.serve(runner, IndexHandler, directory=runner.folder / "site")
    table = f'[tool.vllm-harness]\nwheel-index = "http://{address}"\n'
    (runner.folder / "pyproject.toml").write_text(table)
    runner.env |= {
        "PIP_INDEX_URL": f"http://{address}/pypi",
        "VLLM_HARNESS_CACHE": str(runner.folder / "cache"),
    }


def cut_wheel(runner: Runner) -> None:
    _serve_wheel(runner, _Line(".whl"))
    runner.start()


def kill_in_a_wheel(runner: Runner) -> None:
    _serve_wheel(runner, line := _Line(".whl", stalls=True))
    runner.start()
    runner.wait_for(line.is_cut.is_set)
    runner.was_killed = True
    runner.harness.kill()


def cut_model(runner: Runner) -> None:
    runner.env["HF_ENDPOINT"] = f"http://{_Line('model.safetensors').serve(runner, Hub)}"
    runner.keys["model"] = "a/open"
    runner.start()


def cut_image(runner: Runner) -> None:
    address = _Line("/blobs/").serve(runner, registry_of(image_archive("0.32.0")))
    write_credential_helper(runner.folder, address)
    runner.env |= {"DOCKER_CONFIG": str(runner.folder)}
    runner.env["PATH"] += f":{runner.folder}"
    runner.target = f"image:{address}/vllm:{runner.id}"
    runner.start()
