# Copy to .github/workflows/. See docs/nightly.md. Made from harness/cli/pipelines/.
name: vLLM nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

# Two nights at once would each save a history without the other.
concurrency: vllm-nightly

jobs:
  nightly:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v4

      - name: Restore the history
        uses: actions/cache/restore@v4
        with:
          path: history
          key: vllm-history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: vllm-history-

      - name: Run the night
        run: exec ci/nightly --device cuda --vllm nightly --deadline 4h
        env:
          # A secret that the repository lacks is empty, which counts as not set.
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          VLLM_HARNESS_WEBHOOK_URL: ${{ secrets.VLLM_HARNESS_WEBHOOK_URL }}
          NIGHTLY_ID: ${{ github.run_id }}
          NIGHTLY_RESULTS: ${{ github.workspace }}/history

      - name: Show the summary
        if: always()
        run: cat nightly-report/summary.md >>"$GITHUB_STEP_SUMMARY"

      - name: Upload the report and the recordings
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: vllm-nightly-${{ github.run_attempt }}
          path: nightly-report

      - name: Save the history
        if: always()
        uses: actions/cache/save@v4
        with:
          path: history
          key: vllm-history-${{ github.run_id }}-${{ github.run_attempt }}
