name: Test and regenerate

on:
  push:
  pull_request:
  schedule:
    # Twice a week, because GitHub drops a cache that has gone unused for seven days.
    - cron: "17 3 * * 1,4"
  workflow_dispatch:
    inputs:
      spec:
        description: The spec to run. Its leaderboard goes to leaderboard/<file name>.
        default: specs/full.yaml
        required: true

permissions:
  contents: read

env:
  SPEC: ${{ inputs.spec || 'specs/full.yaml' }}
  # The runners have no GPU, and PyPI's torch for Linux brings gigabytes of CUDA libraries.
  TORCH_INDEX: https://download.pytorch.org/whl/cpu

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
      - name: Install LaTeX, to compile the tables
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends texlive-latex-base texlive-latex-recommended
      - name: Install the CPU build of torch
        # That build comes without Triton, whose interpreter runs the GPU kernels in the tests.
        run: |
          python -m venv .venv
          .venv/bin/pip install --index-url "$TORCH_INDEX" torch torchvision
          .venv/bin/pip install triton
      - run: bash .ci/run
      - run: scripts/test -m slow

  lowest:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install uv
      - name: Test the lower bounds of the dependencies
        run: scripts/lowest
        env:
          UV_TORCH_BACKEND: cpu

  # Not after `test`: its check fails on a stale leaderboard, which is what this job mends.
  rerun:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 350
    concurrency: rerun-${{ github.ref }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
      - name: Install, with the CPU build of torch
        run: |
          pip install --index-url "$TORCH_INDEX" torch torchvision
          pip install '.[backbones]'
      - name: Name the leaderboard
        id: board
        run: |
          name=$(basename "${SPEC%.*}")
          echo "name=$name" >> "$GITHUB_OUTPUT"
          echo "BOARD=leaderboard/$name" >> "$GITHUB_ENV"
      - name: Restore data and finished runs
        id: cache
        uses: actions/cache/restore@v6
        with:
          path: |
            ~/dmharness-data
            leaderboard/${{ steps.board.outputs.name }}/runs
          key: state/${{ steps.board.outputs.name }}/${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: state/${{ steps.board.outputs.name }}/
      - name: Run the spec
        # Short of the job's limit, so that what has finished is still saved.
        timeout-minutes: 320
        run: dmharness run "$SPEC" --out "$BOARD" --data-dir ~/dmharness-data
      - name: Save data and finished runs
        if: always() && steps.cache.outcome == 'success'
        uses: actions/cache/save@v6
        with:
          path: |
            ~/dmharness-data
            leaderboard/${{ steps.board.outputs.name }}/runs
          key: ${{ steps.cache.outputs.cache-primary-key }}
      - run: dmharness leaderboard "$BOARD" --check
      - name: Collect the changes
        run: |
          cat "$BOARD/README.md" >> "$GITHUB_STEP_SUMMARY"
          git add --all -- leaderboard README.md
          git diff --cached --binary > leaderboard.patch
      - uses: actions/upload-artifact@v7
        with:
          name: leaderboard
          path: |
            leaderboard.patch
            leaderboard/${{ steps.board.outputs.name }}
            !leaderboard/*/runs
            !leaderboard/*/models

  # A job of its own, so that no plugin or dependency runs beside a token that can write.
  publish:
    needs: rerun
    if: github.ref_type == 'branch'
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - uses: actions/download-artifact@v8
        with:
          name: leaderboard
          path: ${{ runner.temp }}
      - name: Commit the leaderboard
        run: |
          [ -s "$RUNNER_TEMP/leaderboard.patch" ] || exit 0
          git config user.name "github-actions[bot]"
          git config user.email "41898282+github-actions[bot]@users.noreply.github.com"
          git apply --index --include='leaderboard/*' --include=README.md "$RUNNER_TEMP/leaderboard.patch"
          git commit -m "Regenerate the leaderboard of $SPEC" -m "The results come from $GITHUB_SHA."
          git pull --rebase origin "$GITHUB_REF_NAME"
          git push origin "HEAD:$GITHUB_REF_NAME"
