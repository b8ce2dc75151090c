"""The commands of a case with several servers or API servers, for the text of an issue."""

import shlex
from collections.abc import Iterator

from harness.analysis.logs.servers import node_names
from harness.core.compat.transfer import SIDE_CHANNEL_PORT
from harness.core.recording.format import Manifest
from harness.scenario.roles import keys_of_role

_GPUS = "CUDA_VISIBLE_DEVICES"


def commands_of_servers(manifest: Manifest) -> str:
    """Gives each node's command under its name. Ports stay, since they refer to each other."""
    return "\n".join(_lines(manifest))


def _lines(manifest: Manifest) -> Iterator[str]:
    keys, model, target = manifest["scenario"], manifest["model"], manifest["target"]
    plain = {model["folder"]: model["name"], target["python"]: "python"}
    plain[target["executable"]] = "vllm"
    servers = {node: one for one in manifest.get("servers", ()) for node in one["nodes"]}
    gpus_before = 0
    for number, (node, name) in enumerate(
        zip(manifest["nodes"], node_names(manifest), strict=True)
    ):
        server, env = servers.get(number), keys["env"]
        if server and server["is_restarted"]:
            continue
        if server:
            has_keys = server["role"] in keys["roles"]
            env = keys_of_role(keys, server["role"])["env"] if has_keys else {}
        env = env | {k: v for k, v in node["env"].items() if k == SIDE_CHANNEL_PORT}
        if visible := node["env"].get(_GPUS):  # a container has counted its own from 0
            own = range(gpus_before, gpus_before + visible.count(",") + 1)
            env[_GPUS] = ",".join(map(str, own))
            gpus_before = 0 if manifest.get("share_gpu") else own.stop
        words = [plain.get(word, word) for word in node["command"]]
        yield f"# {name}"
        yield " ".join([*(f"{k}={shlex.quote(v)}" for k, v in env.items()), shlex.join(words)])
