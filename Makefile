PYTHON ?= python3
# torch is pinned so that Umbel and TRL are benchmarked on the same version. Umbel itself supports 2.11 and later.
TORCH ?= torch==2.13.0
# With TORCH_BACKEND=cpu, uv fetches torch's build without CUDA, which is gigabytes smaller.
INSTALL_TORCH = $(if $(TORCH_BACKEND),uv pip install --python $(@D) --torch-backend $(TORCH_BACKEND),$(@D)/bin/pip install) -q
# test-cards compiles for GPUs that are not present. It needs a CUDA build of torch, but no driver.
CUDA_TORCH ?= torch==2.14.1
OLDEST_TRANSFORMERS := 5.19.0
# The tests that depend most on the version of transformers. `make test-oldest OLDEST_TESTS=tests` runs all tests.
OLDEST_TESTS ?= tests/data tests/modeling tests/scoring tests/generation/test_backends.py tests/release tests/test_api_page.py tests/test_private_apis.py \
	$(addprefix tests/trainers/test_,architectures.py checkpoints.py config.py images.py inherited.py stored_models.py towers.py)
# The multi-process tests occupy both cores of a small machine for a minute, so they have their own target.
RANK_TESTS := tests/trainers/test_distributed.py tests/trainers/test_context_parallel.py tests/trainers/test_two_hosts.py
FRAMEWORKS := anthropic langchain langchain-openai openai-agents "pydantic-ai-slim[openai,anthropic]" "smolagents[openai]"
TRL_VERSIONS := 1.14.2 1.21.0
PEERS = $(foreach v,$(TRL_VERSIONS),--peer "TRL $(v)" .venv-trl-$(v)/bin/python)
BIN := .venv/bin
# The tests start many processes, and the larger environments are installed without bytecode, so Python must cache it.
unexport PYTHONDONTWRITEBYTECODE
# These variables keep vLLM on the loopback interface, and turn off its usage reports.
ENGINES := VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 TORCHDYNAMO_DISABLE=1 \
	.venv-engines/bin/python

.PHONY: demo test test-adapters test-ranks test-oldest test-kernels test-simulated test-cards gpu-report compiler test-engines test-frameworks test-browser test-tutorial chromium lint \
	docs bench bench-gpu bench-backends bench-techniques bench-architectures bench-cpu-kernels bench-rollout \
	bench-data bench-endpoint bench-signals bench-startup bench-sweep differential comparison

demo: .venv/ready
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 8 $(RANK_TESTS:%=--ignore %) $(ARGS)

test-adapters: .venv/ready
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m "not exhaustive" tests/adapters $(ARGS)

test-ranks: .venv/ready
	$(BIN)/pytest -q $(RANK_TESTS) $(ARGS)

test-oldest: .venv/ready .venv/oldest/ready
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/pytest -q -n auto --maxprocesses 8 $(OLDEST_TESTS) $(ARGS)

test-kernels: .venv/ready
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m "not exhaustive" tests/kernels $(ARGS)

test-simulated: .venv/ready compiler
	HF_HUB_OFFLINE=1 $(BIN)/python -m pytest -q -p tests.simulated.plugin -n auto --maxprocesses 8 \
		-m "not exhaustive" tests/simulated tests/test_gpu.py $(ARGS)

test-cards: .venv-cards/ready
	.venv-cards/bin/pytest -q -n auto --maxprocesses 8 -m "not exhaustive" tests/cards $(ARGS)

test-engines: .venv-engines/ready
	$(ENGINES) -m pytest -q -m "not exhaustive" tests/engines $(ARGS)

test-frameworks: .venv-frameworks/ready
	.venv-frameworks/bin/python -m pytest -q tests/frameworks $(ARGS)

test-browser: .venv/ready
	$(BIN)/pytest -q tests/browser $(ARGS)

test-tutorial: .venv/ready
	$(BIN)/pytest -q tests/tutorial $(ARGS)

# Install the browser that test-browser needs. This works on Debian, as root.
chromium:
ifneq ($(words $(shell command -v chromium; command -v chromedriver)),2)
	apt-get update -qq
	DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium chromium-driver fonts-dejavu-core
endif

# The simulated device is built with g++. This installs it on Debian, as root.
compiler:
ifeq ($(shell command -v g++),)
	apt-get update -qq
	DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends g++
endif

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/ready
	$(BIN)/python -m tools.options_page
	$(BIN)/python -m tools.api_page

bench: .venv/ready $(TRL_VERSIONS:%=.venv-trl-%/ready)
	$(BIN)/python -m benchmarks.speed.run $(PEERS) $(ARGS)
	$(BIN)/python -m benchmarks.techniques.asynchrony

bench-gpu: .venv/ready $(TRL_VERSIONS:%=.venv-trl-%/ready)
	$(BIN)/python -m benchmarks.gpu.run $(PEERS) $(ARGS)

# This target installs nothing, so that it can run on a machine without network access.
gpu-report:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu.report $(ARGS)

bench-architectures: .venv/ready
	$(BIN)/python -m benchmarks.architectures.run $(ARGS)

bench-backends: .venv-engines/ready
	$(ENGINES) -m benchmarks.techniques.backends $(ARGS)

bench-techniques: .venv/ready
	$(BIN)/python -m benchmarks.techniques.ablation $(ARGS)

bench-cpu-kernels: .venv/ready
	$(BIN)/python -m benchmarks.techniques.cpu_kernels $(ARGS)

bench-rollout: .venv/ready
	$(BIN)/python -m benchmarks.overhead.rollout $(ARGS)

bench-data: .venv/ready
	$(BIN)/python -m benchmarks.overhead.data $(ARGS)

bench-endpoint: .venv/ready
	$(BIN)/python -m benchmarks.overhead.endpoint $(ARGS)

bench-signals: .venv/ready
	$(BIN)/python -m benchmarks.robustness.signals $(ARGS)

bench-startup: .venv-engines/ready
	$(ENGINES) -m benchmarks.overhead.startup $(ARGS)

bench-sweep: .venv/ready .venv-trl-1.14.2/ready
	$(BIN)/python -m benchmarks.speed.sweep .venv-trl-1.14.2/bin/python $(ARGS)

differential: .venv/ready .venv-trl-1.21.0/ready
	$(BIN)/python -m benchmarks.differential.run --trl-python .venv-trl-1.21.0/bin/python
	$(BIN)/python -m benchmarks.differential.agents.run --trl-python .venv-trl-1.21.0/bin/python
	$(BIN)/python -m benchmarks.differential.utilities --trl-python .venv-trl-1.21.0/bin/python

comparison: .venv/ready
	$(BIN)/python -m benchmarks.learning.comparison.run $(ARGS)

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL_TORCH) "$(TORCH)"
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

.venv/oldest/ready: | .venv/ready
	$(BIN)/pip install -q --no-deps --upgrade --target .venv/oldest transformers==$(OLDEST_TRANSFORMERS)
	touch $@

.venv-engines/ready: pyproject.toml tests/engines/install.py
	$(PYTHON) -m venv $(@D)
	$(INSTALL_TORCH) --no-compile torch==2.13.0
	$(@D)/bin/python tests/engines/install.py
	touch $@

# This environment adds its packages to those of .venv, which saves a second copy of torch. reasoning-gym builds a C extension.
.venv-frameworks/ready: .venv/ready | compiler
	$(PYTHON) -m venv $(@D)
	$(BIN)/python -c "import site; print(site.getsitepackages()[0])" > "$$(echo $(@D)/lib/python*/site-packages)/base.pth"
	$(@D)/bin/pip install -q --no-compile -e ".[openenv,reasoning-gym]" $(FRAMEWORKS)
	touch $@

.venv-cards/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --no-compile "$(CUDA_TORCH)"
	$(@D)/bin/pip install -q --no-compile -e ".[peft]" pytest pytest-xdist hypothesis
	touch $@

.venv-trl-%/ready:
	$(PYTHON) -m venv $(@D)
	$(INSTALL_TORCH) "$(TORCH)"
	$(@D)/bin/pip install -q trl==$* peft pillow
	touch $@
