"""vLLM's KV offloading: how it is asked for, and how the GPU's own cache is emptied."""

import re
from collections.abc import Mapping

from harness.core.compat.transfer import TRANSFER_FLAG

# Only with this does a server have /reset_prefix_cache, which leaves a connector's store alone.
DEV_MODE = "VLLM_SERVER_DEV_MODE"
RESET_PREFIX_CACHE = "/reset_prefix_cache"

_SIZE = "kv-offloading-size"
# The connectors that keep KV for later requests, and those from outside vLLM, which may.
_WITH_A_STORE = re.compile(
    r"Offload|LMCache|StoreConnector|FlexKV|HF3FS|ExampleConnector|SharedStorage|module.path"
)


def has_connector(flags: Mapping[str, object]) -> bool:
    return any(flag.startswith((_SIZE, TRANSFER_FLAG)) for flag in flags)


def offloads(flags: Mapping[str, object]) -> bool:
    """Whether the flags name a connector that is known to offload, as NIXL's does not."""
    config = {flag: value for flag, value in flags.items() if flag.startswith(TRANSFER_FLAG)}
    return _SIZE in flags or bool(_WITH_A_STORE.search(str(config)))


def is_most_of(tokens: int, prompt_tokens: int) -> bool:
    """Whether so many tokens can be all the whole blocks of a prompt.

    A connector's blocks can have any size, and the prompt's last token is always computed.
    """
    return 2 * tokens >= prompt_tokens - 1
