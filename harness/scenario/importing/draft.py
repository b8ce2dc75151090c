"""From what a text says to a valid scenario, with a list of all that had to be made up."""

import re
from pathlib import Path

from harness.core.compat.pooling import api_by_flags
from harness.core.compat.transfer import TRANSFER_FLAG, uses_nixl
from harness.core.errors import UsageError
from harness.core.pooling import PATHS
from harness.core.recording.secrets import Masker, without_tokens
from harness.core.text import shorten
from harness.core.topology import DECODE, PREFILL
from harness.scenario.document import KeyPath
from harness.scenario.importing.account import Account
from harness.scenario.importing.launch import Gap, ImportedLaunch
from harness.scenario.importing.server import ServerDraft, first_mistake
from harness.scenario.importing.unknowns import shown, variables_in
from harness.scenario.load import for_api
from harness.scenario.role_writing import split_common
from harness.scenario.roles import ROLE_KEYS
from harness.scenario.writing import Keys, with_key

_BY_ENTRY = ("args", "env")
_LEAST_LOAD = {"requests": 1, "prompt_tokens": 1, "output_tokens": 1}
# A scenario that cannot have one of these tests the same without it.
_NO_LOSS = re.compile(r"shm_size|RAY_\w+|VLLM_CONFIG_ROOT|VLLM_NIXL_SIDE_CHANNEL_PORT")


class Draft:
    """A valid scenario made from a text, with what had to be assumed or left out."""

    def __init__(self, account: Account, model: str | None) -> None:
        self._account, self._folder = account, account.inputs.seen_from or Path("/nonexistent")
        self._notes = notes = ImportedLaunch("")
        servers = [ServerDraft(one, account, model) for one in account.deployment.servers]
        # Of model, topology and mode: what stands in for it.
        self.missing = {k: v for server in servers for k, v in server.missing.items()}
        for server in servers:
            server.keys = self._valid(server.keys | {"load": _LEAST_LOAD}, server.launch)
        self.keys = servers[0].keys if len(servers) == 1 else self._with_roles(*servers)
        self._load()
        self._pooling()
        self.keys = self._valid(self.keys, notes)
        if unused := account.inputs.unused_values:
            raise UsageError(f"{unused[0]} is given a value, but the text does not leave it open")

        self._masker = Masker(account.inputs.secrets)
        launches = [*(server.launch for server in servers), notes]
        gaps = [
            gap._replace(key=("roles", str(one.role), *gap.key))
            if len(servers) > 1 and one.role and gap.key[:1] and gap.key[0] in ROLE_KEYS
            else gap
            for one in launches
            for gap in one.gaps
        ]
        # The variables that would close some of the gaps.
        self.open_variables = variables_in(" ".join(f"{gap.marks}" for gap in gaps))
        safe = (gap._replace(name=self.safe(gap.name), cause=self.safe(gap.cause)) for gap in gaps)
        self.gaps = [*dict.fromkeys(gap._replace(marks="") for gap in safe)]
        self.assumed = self._once(
            [*(x for one in launches for x in one.assumed), *self._defaults()]
        )
        self.left_out = self._once([note for one in launches for note in one.left_out])

    def safe(self, text: str) -> str:
        """Makes a note of text that may quote a secret."""
        return shorten(without_tokens(self._masker.text(shown(text))), 500)

    def _once(self, notes: list[str]) -> list[str]:
        def safe(note: str) -> str:  # as one text, `API_KEY: a secret` would be masked
            return ": ".join(map(self.safe, note.split(": ", 1)))

        return [*dict.fromkeys(map(safe, notes))]

    def _defaults(self) -> list[str]:
        inputs = self._account.inputs
        names = [name for name in inputs.defaulted if name.isidentifier()]
        notes = [f"nothing else sets {', '.join(names)}; see --set"] if names else []
        return notes + ["the script gets no arguments"] * (len(names) < len(inputs.defaulted))

    def _with_roles(self, prefill: ServerDraft, decode: ServerDraft) -> Keys:
        """Puts what both servers have in common beside `roles`."""
        pair = (prefill.keys, decode.keys)
        keys = {key: value for key, value in (pair[0] | pair[1]).items() if key not in ROLE_KEYS}
        keys["mounts"] = [*dict.fromkeys(mount for own in pair for mount in own.get("mounts", ()))]
        for key in ("model", "container", "seed"):
            if pair[0].get(key, keys.get(key)) != keys.get(key):
                cause = "it differs from the decoder's, and a scenario has one for both"
                self._notes.gaps.append(Gap(f"the prefiller's {key}", cause, (key,)))
        servers = {PREFILL: prefill, DECODE: decode}
        common, roles = split_common({role: one.keys for role, one in servers.items()})
        # Sizes are clearer with their role, even where they are the same.
        sizes = {key: common.pop(key) for key in ("parallel", "nodes") if key in common}
        for role, one in servers.items():
            replicas = {"replicas": one.launch.replicas} if one.launch.replicas > 1 else {}
            roles[role] = replicas | sizes | roles[role]
        config = decode.keys["args"].get(TRANSFER_FLAG)
        if not config:
            self._notes.assumed.append("NIXL as the connector")
        elif not uses_nixl(config):
            self._notes.assumed.append(
                "the connector works with the harness's router; see `router`"
            )
        return keys | common | {"roles": roles}

    def _load(self) -> None:
        sections = (self.keys, *self.keys.get("roles", {}).values())
        limits = [own.get("args", {}).get("max-model-len") for own in sections]
        longest = min((one for one in limits if type(one) is int and one > 1), default=1 << 30)
        given, assumed = self._account.load, self._notes.assumed
        if (
            given
            and not first_mistake({"model": "m/m", "load": given})
            and given["prompt_tokens"] + given["output_tokens"] <= longest
        ):
            self.keys["load"] = given
            assumed.append("the benchmark's prompts, which are random here")
            unused = self._account.unused_by_load
            self._notes.left_out += [
                f"--{name}: a scenario's load differs in this" for name in unused
            ]
        else:
            self.keys["load"] = {"requests": 20, "prompt_tokens": min(256, longest // 2)}
            self.keys["load"]["output_tokens"] = min(64, longest // 2)
            assumed.append(
                f"the load: {'the benchmark does not fit' if given else 'none is given'}"
            )

    def _pooling(self) -> None:
        args = self.keys.get("args", {})
        api = api_by_flags(args)
        api = api if api == "completions" else self._account.pooling_api or api
        if api not in PATHS:
            return
        load = self.keys["load"]
        if "max-model-len" not in args and load is not self._account.load:
            load["prompt_tokens"] = 64  # an encoder's context can be short
        self.keys["load"] = for_api(load, api)
        if self.keys.pop("entrypoint", None):
            self._notes.assumed.append(
                "a server in place of LLM(...), since the model is a pooling one"
            )

    def _valid(self, keys: Keys, notes: ImportedLaunch) -> Keys:
        while mistake := first_mistake(keys, self._folder):
            if keys["load"] is _LEAST_LOAD and mistake[0][:1] == ("load",):
                break  # which is for the whole scenario to settle
            keys = self._without(keys, *mistake, notes)
        return {"args": {}, "env": {}} | keys

    @staticmethod
    def _without(keys: Keys, path: KeyPath, cause: str, notes: ImportedLaunch) -> Keys:
        """Removes a key that makes the scenario invalid, and notes why."""
        role, path = (path[:2], path[2:]) if path[:1] == ("roles",) else ((), path)
        section = str(path[0]) if path else ""
        if section == "load" and "entrypoint" in keys:  # a benchmark needs a server
            return with_key(keys, ("entrypoint",), None)
        if path == ("args",):  # the flags as a whole do not suit the nodes, or the roles
            return _without_ray(keys, cause, notes)
        path = path[:2] if section in (*_BY_ENTRY, "container", "mounts") else path[:1]
        if section == "mounts":
            name = str(keys["mounts"][path[1]])
            smaller = keys | {"mounts": [one for one in keys["mounts"] if one != name]}
        else:
            name = (
                f"--{path[-1]}"
                if section == "args"
                else ".".join(map(str, path[section == "env" :]))
            )
            smaller = with_key(keys, (*role, *path), None) if path else keys
            if role:
                smaller["roles"] = {
                    key: smaller.get("roles", {}).get(key, {}) for key in keys["roles"]
                }
        if section in ("model", "parallel") or smaller == keys:
            raise UsageError(
                f"the text's {section or 'settings'} cannot be used: {without_tokens(cause)}"
            )
        cause = re.sub(r"^\S+ cannot be set[^:]*: |; remove (?:it|shm_size).*|^nodes: ", "", cause)
        if _NO_LOSS.fullmatch(name):
            notes.left_out.append(f"{name}: {cause}")
        else:
            notes.gaps.append(Gap(name, cause, (*role, *path[: 1 if section == "mounts" else 2])))
        return smaller


def _without_ray(keys: Keys, cause: str, notes: ImportedLaunch) -> Keys:
    """Falls back to vLLM's own way of spreading ranks, where a scenario cannot have Ray's."""

    def without(own: Keys) -> Keys:
        flags = own.get("args", {}).items()
        return own | {
            "args": {k: v for k, v in flags if not k.endswith(("r-backend", "l-backend"))}
        }

    smaller = without(keys)
    if roles := keys.get("roles"):
        smaller["roles"] = {
            role: without(own) if "args" in own else own for role, own in roles.items()
        }
    if smaller == keys:
        raise UsageError(f"the text's flags cannot be used: {without_tokens(cause)}")
    notes.gaps.append(
        Gap("the back end", cause.removeprefix("args: ").partition(";")[0], ("args",))
    )
    return smaller
