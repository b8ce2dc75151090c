"""A Docker engine of the campaign's own, since it stops and kills engines."""

import json
import secrets
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

import docker
from docker.errors import DockerException


class Engine:
    def __init__(self, folder: Path, keeps_containers: bool = False) -> None:
        """With `keeps_containers`, they live on while the engine is away."""
        folder.mkdir(parents=True)
        self.address = f"unix://{folder}/docker.sock"
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None
        settings = {
            "hosts": [self.address],
            "data-root": f"{folder}/data",
            "exec-root": f"{folder}/x",
            "pidfile": f"{folder}/pid",
            "containerd-namespace": f"campaign-{secrets.token_hex(4)}",
            "live-restore": keeps_containers,
            "max-download-attempts": 1,
            # Containers use the host's network, so it needs no bridge and no firewall rules.
            "bridge": "none",
            **dict.fromkeys(("iptables", "ip-masq", "ip-forward"), False),
        }
        (folder / "daemon.json").write_text(json.dumps(settings))

    def start(self) -> None:
        # That of a killed engine's containerd, which may not have been reaped yet.
        (self._folder / "x/containerd/containerd.pid").unlink(missing_ok=True)
        with (self._folder / "log").open("ab") as log:
            command = ["dockerd", "--config-file", f"{self._folder}/daemon.json"]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        while self._process.poll() is None:
            try:
                self.containers()
                return
            except (DockerException, OSError):
                time.sleep(0.1)
        raise RuntimeError(f"dockerd does not start: {(self._folder / 'log').read_text()[-500:]}")

    def stop(self, number: int = signal.SIGTERM) -> None:
        if self._process:
            self._process.send_signal(number)
            self._process.wait()

    def containers(self) -> list[dict[str, Any]]:
        with docker.APIClient(self.address) as api:
            return list(api.containers(all=True, filters={"label": "vllm-harness"}))

    def remove(self, container: dict[str, Any]) -> None:
        with docker.APIClient(self.address) as api:
            api.remove_container(container["Id"], force=True, v=True)

    def close(self) -> None:
        if self._process and self._process.poll() is None:
            for container in self.containers():
                self.remove(container)
        self.stop()
        unmount_below(self._folder)


def unmount_below(folder: Path) -> None:
    places = (row.split()[1] for row in Path("/proc/mounts").read_text().splitlines())
    for place in sorted((p for p in places if Path(p).is_relative_to(folder)), reverse=True):
        subprocess.run(["umount", "--lazy", place], check=True)
