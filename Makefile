PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
TORCH := $(shell grep '^torch==' constraints.txt)

.PHONY: install demo lint test test-oldest test-slow bench gpu-check

install: .venv/installed

# On Linux, torch's default build brings gigabytes of CUDA. Without a GPU, take a CPU build: one that pip
# already knows of, or else PyTorch's own.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		echo "No GPU: installing the CPU build of torch"; \
		$(PIP) install --no-compile --no-deps '$(TORCH)+cpu' 2>/dev/null || \
		$(PIP) install --no-compile --no-deps '$(TORCH)+cpu' --index-url https://download.pytorch.org/whl/cpu; \
	fi
	$(PIP) install --no-compile --constraint constraints.txt --editable '.[train,dev]'
	@# pip would compile on one core, packages' own tests included. A few files are for other Pythons, and fail.
	@$(BIN)/python -m compileall -qq -j0 -x '/tests/' .venv/lib || true
	touch $@

demo: install
	$(BIN)/python examples/demo.py

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal

.venv/peers: .venv/installed
	$(PIP) install --constraint constraints.txt --editable '.[trl,cluster]'
	touch $@

# These pin other versions of shared packages, so each gets an environment that lies over the main one.
# verl imports TransferQueue and cachetools without requiring them. Its version of transformers cannot import a newer kernels.
PIN_verl := verl==0.9.1 TransferQueue==0.1.11 cachetools 'kernels<0.13'
PIN_art := openpipe-art==0.5.18
PIN_verifiers := verifiers==0.4.0
PIN_trackers := wandb trackio
SITE = -c 'import site; print(site.getsitepackages()[0])'

.venv/with-%/installed: .venv/peers
	$(PYTHON) -m venv --without-pip $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(@D)/bin/python $(SITE))/main.pth"
	$(@D)/bin/python -m pip --quiet --disable-pip-version-check install $(PIN_$*) $(TORCH)
	touch $@

# The lowest versions that pyproject.toml allows, on a newer Python than the main environment's. uv fetches that
# Python if the machine has none.
OLDEST := torch==2.11.0 transformers==5.17.0
.venv/oldest/installed: .venv/installed
	$(BIN)/uv venv --quiet --clear --python 3.12 $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) $(OLDEST) --editable '.[trl]' pytest pytest-timeout pytest-xdist hypothesis scipy
	touch $@

test-oldest: .venv/oldest/installed
	.venv/oldest/bin/pytest --numprocesses 2 tests/trainer tests/runs/test_train.py tests/runs/test_flagship.py

test-slow: test-oldest $(foreach peer,verl art verifiers trackers,.venv/with-$(peer)/installed)
	$(BIN)/pytest -m slow --numprocesses 2 --dist worksteal

# This installs nothing, since a machine with a GPU may have no network. It uses .venv if `make install` has made it.
gpu-check:
	$(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check

# The benchmarks take hours, so what each one prints is kept, in a folder that is named after a checksum of the package.
# After an interruption, `make bench` goes on. A name is a module in benchmarks/, with its part after a hyphen.
BENCHMARKS := training overlap learning-curves learning-staleness learning-ppo launch recording reporting week \
	scanning scan_accuracy loophole viewing replay replay_accuracy grading simulator keeping_up detection health
KEPT := runs/bench/$(firstword $(shell find nibble constraints.txt -type f ! -name '*.pyc' | LC_ALL=C sort | xargs cat | cksum))
WITH_training := --updates 4 --trl-updates 2
WITH_scanning := --folder $(KEPT)/million
WITH_viewing := $(WITH_scanning)
WITH_replay_accuracy := $(KEPT)/replayed
WITH_keeping_up := $(if $(CLUSTER),--cluster $(CLUSTER))
WITH_detection := --plot docs/monitor.svg

bench: $(BENCHMARKS:%=$(KEPT)/%.md)
	@tail -n +1 $^

.SECONDEXPANSION:
$(KEPT)/%.md: benchmarks/$$(firstword $$(subst -, ,$$*)).py | .venv/peers
	@mkdir -p $(@D)
	$(BIN)/python -m benchmarks.$(subst -, ,$*) $(WITH_$*) > $@.part
	@mv $@.part $@
