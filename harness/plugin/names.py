"""The words by which the fixture, its mark and its skips are known."""

FIXTURE, MARK = "vllm_server", "vllm_scenario"
CANNOT_RUN = "vllm-harness cannot run this here"
