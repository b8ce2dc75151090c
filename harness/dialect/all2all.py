"""The all-to-all back ends, which carry tokens between the experts of DP ranks."""

from collections.abc import Mapping

from pydantic import JsonValue

VARIABLE = "VLLM_ALL2ALL_BACKEND"  # what became --all2all-backend
# vLLM only warns of these, and runs another back end.
REMOVED = {"pplx": ">=0.17", "naive": ">=0.19"}
# The releases in which vLLM turns CUDA graphs off for a back end.
WITHOUT_GRAPHS = {"deepep_high_throughput": "!=0.10.2", "moonep": ">=0.31"}
# What vLLM's log calls each one's manager: its class, or before 0.11.1 a few words.
MANAGERS = {
    "allgather_reducescatter": ("AgRsAll2AllManager", "AllGather-ReduceScatter"),
    "naive": ("NaiveAll2AllManager", "naive"),
    "pplx": ("PPLXAll2AllManager", "PPLX"),
    "deepep_high_throughput": ("DeepEPHTAll2AllManager", "DeepEP High-Throughput"),
    "deepep_low_latency": ("DeepEPLLAll2AllManager", "DeepEP Low-Latency"),
    "deepep_v2": ("DeepEPV2All2AllManager",),
    "flashinfer_all2allv": (
        *("FlashInferNVLinkTwoSidedManager", "FlashInferAllToAllManager", "Flashinfer all2allv"),
    ),
    "flashinfer_nvlink_two_sided": ("FlashInferNVLinkTwoSidedManager",),
    "flashinfer_nvlink_one_sided": ("FlashInferNVLinkOneSidedManager",),
    "mooncake_ep": ("MooncakeEPAll2AllManager",),
    "moonep": ("MoonEPAll2AllManager",),
    "nixl_ep": ("NixlEPAll2AllManager",),
    "passthrough": ("PassThroughAll2AllManager",),
    **dict.fromkeys(
        ("mori", "mori_high_throughput", "mori_low_latency"),
        ("MoriAll2AllManager", "MoriEPv2All2AllManager"),
    ),
}


def backend_in(flags: Mapping[str, JsonValue], env: Mapping[str, str]) -> str:
    """The back end that a scenario asks for, or nothing if it leaves the choice to vLLM."""
    backend = str(flags.get("all2all-backend", env.get(VARIABLE, "")))
    return "" if backend == "auto" else backend
