"""The options of the command line, pytest, pyproject.toml and the Python API.

To add one, declare it here and give `Settings` its type and default.
pytest imports this module in every project that has the plugin, so it has to stay light.
"""

from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

# The places to run, by their names for --runtime. Each is imported only when it is used.
BACKENDS = {
    "apptainer": "harness.backends.apptainer:ApptainerBackend",
    "docker": "harness.backends.host.backend:DockerBackend",
    "kubernetes": "harness.backends.kubernetes.backend:KubernetesBackend",
    "local": "harness.backends.host.backend:LocalBackend",
    "slurm": "harness.backends.slurm.backend:SlurmBackend",
    "ssh": "harness.backends.ssh.backend:SshBackend",
}
DEFAULT_BACKEND = "harness.backends.host.backend:HostBackend"
if TYPE_CHECKING:
    BackendName = str
else:
    BackendName = Literal[tuple(BACKENDS)]


class Affects(Enum):
    """What an option has a say in. The first two decide a run, and so are in its `RunSpec`."""

    TARGET = auto()  # which vLLM runs, and in what
    CASE = auto()  # how a case is run and judged
    REPORT = auto()  # what is gathered after a failure, and where recordings go
    SERVER = auto()  # a server that is tested in place of a launch, which no search can use
    WHOLE_RUN = auto()  # which cases run and how often; searches do not take these


class Option(NamedTuple):
    """One option, under the name that the command line and pyproject.toml give it."""

    name: str
    help: str
    metavar: str | None = None  # None for a switch
    choices: tuple[str, ...] = ()
    affects: Affects = Affects.CASE
    collects: str | None = None  # the setting that lists its values, if it can be repeated
    if_repeated: str | None = None  # advice, if a run takes only one of those values
    is_path: bool = False
    in_api: bool = False  # `run_scenario` and `serve` take it, and `api.Options` has its type

    @property
    def attribute(self) -> str:
        return self.collects or self.name.replace("-", "_")

    @property
    def decides_run(self) -> bool:
        return self.affects in (Affects.TARGET, Affects.CASE)

    @property
    def flag(self) -> str:
        return f"--{self.name}"

    @property
    def pytest_flag(self) -> str:
        return "--vllm" if self.name == "vllm" else f"--vllm-{self.name}"

    @property
    def pytest_dest(self) -> str:
        return f"vllm_harness_{self.attribute}"

    def argparse_keywords(self) -> dict[str, Any]:
        if self.metavar is None:
            return {"action": "store_true", "default": None, "help": self.help}
        keywords = {"metavar": self.metavar, "choices": self.choices or None, "help": self.help}
        return keywords | {"action": "append" if self.collects else "store"}


OPTIONS = (
    Option(
        "vllm",
        "which vLLM: a release, latest, nightly, a commit hash, image:REF, python:PATH, pr:N "
        "or community-cpu:RELEASE (default: latest on GPUs, a pinned release on the CPU)",
        "TARGET",
        affects=Affects.TARGET,
        collects="vllm",
        if_repeated="only `vllm-harness run` compares two vLLMs",
        in_api=True,
    ),
    Option(
        "with",
        "add or pin a package in the target; can be repeated",
        "PKG==V",
        affects=Affects.TARGET,
        collects="additions",
    ),
    Option(
        "patch",
        "lay Python changes over the target",
        "FILE|CHECKOUT",
        affects=Affects.TARGET,
        collects="patch",
        if_repeated="join the patches in one file, in their order, "
        "or name a checkout that has them all",
        is_path=True,
        in_api=True,
    ),
    Option(
        "dependencies-as-of",
        "give a wheel the dependencies of this day (default: those of a release's own day)",
        "DATE",
        affects=Affects.TARGET,
    ),
    Option(
        "runtime",
        "where to run (default: docker for an image, else local)",
        "|".join(BACKENDS),
        tuple(BACKENDS),
        affects=Affects.TARGET,
        in_api=True,
    ),
    Option(
        "device",
        "what to run on (default: cuda where NVIDIA hardware is present, else cpu)",
        "cuda|cpu",
        ("cuda", "cpu"),
        in_api=True,
    ),
    Option(
        "url",
        "test the server that is running there, and start none",
        "URL",
        affects=Affects.SERVER,
        in_api=True,
    ),
    Option(
        "server-log",
        "with --url: follow the server's log in this file; can be repeated",
        "LOG",
        affects=Affects.SERVER,
        collects="server_logs",
    ),
    Option(
        "server-log-command",
        "with --url: follow what this prints, such as 'kubectl logs -f POD'; can be repeated",
        "COMMAND",
        affects=Affects.SERVER,
        collects="server_log_commands",
    ),
    Option("tiny", "use each scenario's stand-in model on a GPU too", in_api=True),
    Option(
        "share-gpu",
        "run every rank as its own vLLM node, all on one GPU (or on the CPU)",
        in_api=True,
    ),
    Option("share-compile-cache", "keep compile caches from one case to the next"),
    Option("strict", "fail on known shutdown findings and on unknown ERROR lines", in_api=True),
    Option("launch-anyway", "launch a case even if its model's config.json rules it out"),
    Option("core-dumps", "turn CUDA core dumps on from the first run, which saves a rerun"),
    Option(
        "follow-up",
        "the time for reruns that name a faulting kernel, or 0 for none (default: 20m)",
        "DURATION",
        affects=Affects.REPORT,
    ),
    Option(
        "known-good",
        "a vLLM that works here, to tell a broken machine from a bug",
        "TARGET",
        affects=Affects.REPORT,
    ),
    Option(
        "repeat",
        "run each case this often, and report how often it fails",
        "N",
        affects=Affects.WHOLE_RUN,
    ),
    Option(
        "retries",
        "run a failed case up to this often again, to see if it is flaky",
        "N",
        affects=Affects.WHOLE_RUN,
    ),
    Option(
        "deadline",
        "end the run after this long, such as 4h, with a full report",
        "DURATION",
        affects=Affects.WHOLE_RUN,
    ),
    Option(
        "shard",
        "run one of several parts of equal cost, such as 1/3",
        "I/N",
        affects=Affects.WHOLE_RUN,
    ),
    Option(
        "night",
        "a name that all shards and reruns of one night share",
        "ID",
        affects=Affects.WHOLE_RUN,
    ),
    Option(
        "rules",
        "a file of your own failure rules and harmless lines",
        "FILE",
        is_path=True,
        in_api=True,
    ),
    Option(
        "results",
        "where recordings go (default: results)",
        "DIR",
        affects=Affects.REPORT,
        is_path=True,
        in_api=True,
    ),
    Option(
        "base-image",
        "the image for a wheel or python: target in a container (default: this host's /usr)",
        "REF",
        affects=Affects.TARGET,
    ),
)
BY_ATTRIBUTE = {option.attribute: option for option in OPTIONS}
OF_A_WHOLE_RUN = tuple(o.name for o in OPTIONS if o.affects is Affects.WHOLE_RUN)
