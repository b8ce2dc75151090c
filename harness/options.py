"""The options that pytest, the command line and pyproject.toml share.

pytest imports this module in every project that has the plugin, so it has to stay light.
"""

from typing import Any, NamedTuple


class Option(NamedTuple):
    name: str
    help: str
    metavar: str | None = None  # None for a switch
    choices: tuple[str, ...] = ()
    collects: str | None = None  # the setting that lists its values, if it can be repeated

    @property
    def attribute(self) -> str:
        return self.collects or self.name.replace("-", "_")

    @property
    def pytest_flag(self) -> str:
        return "--vllm" if self.name == "vllm" else f"--vllm-{self.name}"

    def argparse_keywords(self) -> dict[str, Any]:
        if self.metavar is None:
            return {"action": "store_true", "default": None, "help": self.help}
        keywords = {"metavar": self.metavar, "choices": self.choices or None, "help": self.help}
        return keywords | {"action": "append" if self.collects else "store"}


OF_A_WHOLE_RUN = ("repeat", "retries", "deadline", "shard", "night")
RULES = Option("rules", "a file of your own failure rules and harmless lines", "FILE")
OPTIONS = (
    Option(
        "vllm",
        "which vLLM: a release, latest, nightly, a commit hash, image:REF, python:PATH, pr:N "
        "or community-cpu:RELEASE (default: latest on GPUs, a pinned release on the CPU)",
        "TARGET",
        collects="vllm",
    ),
    Option(
        "with", "add or pin a package in the target; can be repeated", "PKG==V", (), "additions"
    ),
    Option("patch", "lay Python changes over the target", "FILE|CHECKOUT", collects="patch"),
    Option(
        "dependencies-as-of",
        "give a wheel the dependencies of this day (default: those of a release's own day)",
        "DATE",
    ),
    Option(
        "runtime",
        "where to run (default: docker for an image, else local)",
        "docker|local|slurm",
        ("docker", "local", "slurm"),
    ),
    Option(
        "device",
        "what to run on (default: cuda where NVIDIA hardware is present, else cpu)",
        "cuda|cpu",
        ("cuda", "cpu"),
    ),
    Option("tiny", "use each scenario's stand-in model on a GPU too"),
    Option("share-gpu", "run every rank as its own vLLM node, all on one GPU (or on the CPU)"),
    Option("share-compile-cache", "keep compile caches from one case to the next"),
    Option("strict", "fail on known shutdown findings and on unknown ERROR lines"),
    Option("core-dumps", "turn CUDA core dumps on from the first run, which saves a rerun"),
    Option(
        "follow-up",
        "the time for reruns that name a faulting kernel, or 0 for none (default: 20m)",
        "DURATION",
    ),
    Option("known-good", "a vLLM that works here, to tell a broken machine from a bug", "TARGET"),
    Option("repeat", "run each case this often, and report how often it fails", "N"),
    Option("retries", "run a failed case up to this often again, to see if it is flaky", "N"),
    Option("deadline", "end the run after this long, such as 4h, with a full report", "DURATION"),
    Option("shard", "run one of several parts of equal cost, such as 1/3", "I/N"),
    Option("night", "a name that all shards and reruns of one night share", "ID"),
    RULES,
    Option("results", "where recordings go (default: results)", "DIR"),
    Option(
        "base-image",
        "the image for a wheel or python: target under Docker (default: this host's /usr)",
        "REF",
    ),
)
