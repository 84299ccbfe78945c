PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Peers that tests and benchmarks compare us with. Their own pins clash with ours, so they come without them.
PEERS := ai2-olmo-core cached-path bettermap dataclass-extensions importlib_resources ncp-olmo-eval
# The oldest and the newest PyTorch that we support. Each of their CUDA builds takes 5 GB in build/.
CUDA_TORCHES := 2.11.0 $(shell sed -n 's/^torch==//p' requirements-newest.txt)
BENCHMARKS := step_speed train_speed kernel_speed compiled_kernels planned_memory data_speed decode_speed adapt_speed \
	long_context

.PHONY: demo test test-slow test-cluster test-cuda bench-host test-hub test-install lint typecheck bench gpu-check docs

demo: $(VENV)/.demo shards/demo/manifest.json
	$(BIN)/ncp train demo
	$(BIN)/ncp report runs/demo
	$(BIN)/ncp generate runs/demo --prompt "def main(" --max-tokens 64 --temperature 0.8 --seed 0

shards/demo/manifest.json: | $(VENV)/.demo
	$(BIN)/ncp tokenize "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
		--include '*.py' --exclude test --exclude tests --exclude idle_test --exclude site-packages \
		--train-vocab 2048 --held-out 0.03 --out shards/demo

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow --numprocesses auto --maxprocesses 8 --dist loadfile

test-cluster: $(VENV)/.dev
	$(BIN)/pytest -m cluster

test-cuda:
	$(MAKE) --jobs 2 --output-sync --keep-going $(addprefix test-cuda-,$(CUDA_TORCHES))

# Compiling is slow, so the two share the work. The newest PyTorch gets a whole `make gpu-check`, and of the real-size
# steps only those at 190M.
CHOSEN := -k 'not test_steps or launches_at_190m'
test-cuda-2.11.0: CHOSEN := -k 'not every_part_of_gpu_check'
test-cuda-%: build/cuda-%/.ready
	build/cuda-$*/bin/pytest -m cuda tests/cuda -p no:cacheprovider $(CHOSEN)

test-hub: $(VENV)/.dev
	$(BIN)/pytest -m hub

test-install: $(VENV)/.dev
	$(BIN)/pytest -m install

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy needs a folder named ncp; this link to the root gives it one.
typecheck: $(VENV)/.dev
	mkdir -p build/typecheck && ln -sfn ../.. build/typecheck/ncp
	cd build/typecheck && MYPYPATH=ncp/bench "$(abspath $(BIN))/mypy" --config-file ../../pyproject.toml \
		$(addprefix ncp/,$(wildcard *.py) launch analysis train model data kernels bench examples)

bench: $(VENV)/.dev
	failed=0; for name in $(BENCHMARKS); do $(BIN)/python bench/$$name.py || failed=1; done; exit $$failed

# BEFORE may name a commit to compare with.
bench-host: build/cuda-2.11.0/.ready
	build/cuda-2.11.0/bin/python tests/cuda/null_gpu.py bench/host_work.py $(BEFORE)

# It installs nothing, as a GPU node may have no network.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) bench/gpu_check.py

docs: $(VENV)/.demo
	$(BIN)/python docs/write_reference.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The pin takes any build of that PyTorch, so one that was put in for an older driver stays.
$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[report]'
	touch $@

# With ===, pip does not take a build with a suffix, such as +cpu. That PyTorch then chooses its own Triton.
.PRECIOUS: build/cuda-%/.ready
build/cuda-%/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	grep -Ev '^(torch|triton|setuptools)==' constraints.txt >$(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --disable-pip-version-check --constraint $(@D)/constraints.txt \
		'torch===$*' --editable '.[float8,lora]' boto3 dill google-cloud-storage pandas pytest
	$(@D)/bin/pip install --quiet --disable-pip-version-check --constraint constraints.txt --no-deps $(PEERS)
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps $(PEERS)
	touch $@ $(VENV)/.demo
