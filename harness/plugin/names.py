"""The words by which the fixture, its mark and its skips are known."""

import pytest

FIXTURE, MARK = "vllm_server", "vllm_scenario"
CANNOT_RUN = "vllm-harness cannot run this here"
# In the stash while pytest is asked what it ignores, so that the plugin does not overrule it.
WANTS_OWN_ANSWER: pytest.StashKey[bool] = pytest.StashKey()
