"""Scenarios are collected by the `vllm-harness` plugin; only the project's own flags live here."""


def pytest_addoption(parser):
    parser.addoption(
        "--real-vllm",
        action="store_true",
        help="also run the project's tests that start real vLLM (minutes each)",
    )
    parser.addoption(
        "--cuda-build",
        action="store_true",
        help="also run the tests of vLLM's CUDA wheel on simulated GPUs (minutes each)",
    )
    parser.addoption("--gpu", action="store_true", help="also run the tests that need a GPU")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
