"""Shrinking names its steps in the terminal and in its answer."""

from harness.search.shrink.steps import RemovableItems, dimensions


def test_no_step_is_named_by_a_commands_secret():
    client = {"pattern": "command", "command": ["client", "--hf-token", "Zq7xW2mKp9Lr"]}
    keys = {"model": {"name": "tiny-dense"}, "load": [{"requests": 1}, client]}
    heaps = [
        dimension
        for dimension in dimensions(keys, has_experts=False)
        if isinstance(dimension, RemovableItems)
    ]
    labels = [removable.without([item]).label for removable in heaps for item in removable.items]
    (label,) = [label for label in labels if "--hf-token" in label]
    assert '"--hf-token", "[masked]"' in label
