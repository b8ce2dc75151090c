# Upload with `buildkite-agent pipeline upload ci/buildkite-nightly.yml`. See docs/nightly.md.
# Made from harness/cli/pipelines/.
steps:
  - label: vLLM nightly
    key: nightly
    agents:
      queue: gpu
    timeout_in_minutes: 360
    # Two nights at once would each report on a history without the other.
    concurrency: 1
    concurrency_group: vllm-nightly
    env:
      # It outlasts the checkout. With several agents, put it on storage that they share.
      NIGHTLY_RESULTS: /var/lib/buildkite-agent/vllm-history
    # Each secret comes from the agent's environment, or else from Buildkite's secrets.
    command: |
      export HF_TOKEN="$${HF_TOKEN:-$$(buildkite-agent secret get HF_TOKEN || true)}"
      export VLLM_HARNESS_WEBHOOK_URL="$${VLLM_HARNESS_WEBHOOK_URL:-$$(buildkite-agent secret get VLLM_HARNESS_WEBHOOK_URL || true)}"
      export NIGHTLY_ID="$$BUILDKITE_BUILD_ID"
      exec ci/nightly --device cuda --vllm nightly --deadline 4h
    artifact_paths: nightly-report/*

  - label: Summary
    depends_on: nightly
    allow_dependency_failure: true
    agents:
      queue: gpu
    command:
      - buildkite-agent artifact download nightly-report/summary.md . --step nightly
      - buildkite-agent annotate --context vllm-nightly <nightly-report/summary.md
