"""Each option is declared once, and what static typing repeats of it agrees."""

from argparse import Namespace
from datetime import date
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest

from harness.api.running import Options, StrPath
from harness.cli import common
from harness.cli.main import _parser
from harness.core.errors import UsageError
from harness.plugin.run import settings_of
from harness.scenario.options import OPTIONS
from harness.scenario.project import Project
from harness.scenario.settings import Settings, load_settings

ONLY_IN_THE_TABLE = {
    *("scenarios", "wheel_index", "image_repository", "slurm_options", "cpu_fallback"),
    *("dump_limit", "log_limit", "cache_limit", "slurm_containers"),
    *("ssh_hosts", "ssh_options", "ssh_runtime", "ssh_env"),
    *("kubernetes_context", "kubernetes_namespace", "kubernetes_pod_template"),
    *("kubernetes_gpu_resource", "kubernetes_gpus_per_node", "kubernetes_at_once"),
}
# By metavar, so that most new options need no line here: as it is written, and as it is held.
SAMPLES = {
    "PKG==V": (["ray==2.9"], ["ray==2.9"]),
    "TARGET": ("0.11.0", "0.11.0"),
    "DATE": ("2025-09-13", date(2025, 9, 13)),
    "DURATION": ("2m", 120.0),
    "N": (3, 3),
    "URL": ("http://canary:8000", "http://canary:8000"),
    "LOG": (["/var/log/vllm.log"], ["/var/log/vllm.log"]),
    "COMMAND": (["docker logs -f vllm"], ["docker logs -f vllm"]),
    "I/N": ("2/3", (2, 3)),
}
each_option = pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.name)


def sample(option, folder):
    """A value that is not the default."""
    if option.metavar is None:
        return True, True
    if option.is_path:
        return f"my {option.name}", folder / f"my {option.name}"
    text = option.choices[0] if option.choices else "some/name:1"
    return SAMPLES.get(option.metavar, (text, text))


def types_in(annotation):
    return (
        [annotation] if get_origin(annotation) is Literal else get_args(annotation) or [annotation]
    )


def test_settings_has_a_field_for_each_option_and_no_stray_one():
    assert Settings.model_fields.keys() == {o.attribute for o in OPTIONS} | ONLY_IN_THE_TABLE


@each_option
def test_the_field_has_the_options_name_and_type(option):
    field = Settings.model_fields[option.attribute]
    types = types_in(field.annotation)
    choices = [word for one in types if get_origin(one) is Literal for word in get_args(one)]
    assert (field.alias, tuple(choices)) == (option.name, option.choices)
    assert (bool in types, Path in types) == (option.metavar is None, option.is_path)
    assert (get_origin(field.annotation) is list) == bool(
        option.collects and not option.if_repeated
    )


def test_the_apis_keywords_are_typed_as_they_are_declared():
    def type_of(option):
        if option.choices:
            return Literal[option.choices]
        return StrPath if option.is_path else str if option.metavar else bool

    assert Options.__annotations__ == {o.attribute: type_of(o) for o in OPTIONS if o.in_api}


@each_option
def test_the_command_pytest_and_the_table_agree(option, tmp_path, monkeypatch, pytestconfig):
    monkeypatch.chdir(tmp_path)
    written, held = sample(option, tmp_path)
    words = [] if written is True else written if isinstance(written, list) else [str(written)]
    url = {"url": SAMPLES["URL"][0]} if option.name.startswith("server-log") else {}
    own, pytests = (
        [f"{prefix}url={text}" for text in url.values()] for prefix in ("--", "--vllm-")
    )
    parsed = pytestconfig._parser.parse_known_args([option.pytest_flag, *words, *pytests])
    config = Namespace(getoption=vars(parsed).get)
    from_table = load_settings(Project(tmp_path, {option.name: written} | url), {})
    assert getattr(from_table, option.attribute) == held != getattr(Settings(), option.attribute)
    assert common.settings(_parser().parse_args(["run", option.flag, *words, *own])) == from_table
    assert settings_of(config, Project(tmp_path, None)) == from_table


def test_an_option_without_a_parser_of_its_own_is_checked_by_its_type(tmp_path):
    with pytest.raises(UsageError, match="the device option: Input should be 'cuda' or 'cpu'"):
        load_settings(Project(tmp_path, None), {"device": "tpu"})
