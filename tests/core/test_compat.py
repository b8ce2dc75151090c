"""What the check against vLLM's source releases has corrected."""

import pytest

from harness.core.compat.flags import (
    RESERVED_FLAGS,
    canonical_flag,
    is_default,
    is_unset,
    render_flags,
    sets_graph_mode,
)
from harness.core.compat.versions import cpu_threads_binding


@pytest.mark.parametrize(
    ("flag", "value", "with_it", "without"),
    [
        ("allowed-origins", ["*"], "0.31.0", "0.32.0"),
        ("cuda-graph-sizes", [512], "0.9.2", "0.10.0"),
        ("gpu-memory-utilization", 0.92, "0.33.0", "0.34.0"),
        ("multi-step-stream-outputs", True, "0.6.3", "0.6.2"),
        ("scheduler-cls", "vllm.core.scheduler.Scheduler", "0.11.0", "0.11.1"),
        ("use-v2-block-manager", True, "0.6.3", "0.6.3.post1"),
        ("use-v2-block-manager", True, "0.6.5", "0.6.4"),
    ],
)
def test_a_default_that_changed(flag, value, with_it, without):
    assert [is_default(flag, value, version) for version in (with_it, without)] == [True, False]


def test_a_switch_that_is_off_says_something_only_where_it_is_on_by_default():
    assert [is_unset("use-v2-block-manager", False, v) for v in ("0.6.2", "0.6.5")] == [True, False]


def test_short_flags_meet_the_checks_of_their_long_forms():
    assert canonical_flag("-dpm") in RESERVED_FLAGS
    assert sets_graph_mode(canonical_flag("-O.cudagraph_mode"), "NONE")


def test_origins_are_one_word_of_json():
    words = render_flags({"allowed-origins": ["*"], "api-key": ["a", "b"]})
    assert words == ["--allowed-origins", '["*"]', "--api-key", "a", "b"]


def test_the_first_release_with_nobind():
    assert [cpu_threads_binding(v, [0], 1) for v in ("0.11.0", "0.11.1")] == ["all", "nobind"]
