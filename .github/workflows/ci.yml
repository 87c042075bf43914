name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  make:
    name: make ${{ matrix.targets }}
    strategy:
      fail-fast: false
      matrix:
        # Those of .ci/run. Each has a runner to itself, so no disk holds more than one environment.
        targets:
          [test, test-adapters, test-ranks, test-kernels, test-simulated, test-cards, test-oldest, test-frameworks, chromium test-browser, test-engines, test-tutorial]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: python:3.11-bookworm # Debian, as root, so that apt-get installs Chromium
      options: --init --shm-size 4g # tests kill process trees, and vLLM's workers share memory
    env:
      TORCH_BACKEND: cpu
      PIP_NO_CACHE_DIR: "1"
      UV_NO_CACHE: "1"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: pip install uv
      - run: make ${{ matrix.targets }}
