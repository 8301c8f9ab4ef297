PYTHON ?= python3
# Harbor needs 3.12 or later.
PYTHON312 ?= python3.12
BIN := .venv/bin
TORCH := $(shell grep '^torch==' constraints.txt)
# The version that `make test-real` serves: 1.0.1 or 0.5.23.
SGLANG ?= 1.0.1
SGLANG_VENV := $(if $(filter 0.5.23,$(SGLANG)),.venv-sglang,.venv-sglang-$(SGLANG))

.PHONY: install demo docs test test-real test-browser test-containers test-base-image test-agents test-verl test-verl-v1 test-verl-train test-verl-modes test-ray test-ray-containers test-slime lint benchmark benchmark-containers benchmark-ray benchmark-scheduling benchmark-verl

demo: .venv/.ready
	$(BIN)/rollgym demo

docs: .venv/.ready
	$(BIN)/python -m docs.make_reference

# The environments that CI uses. Each target also builds those that it needs.
install: .venv/.ready .venv-verl/.ready $(SGLANG_VENV)/.ready .venv-harbor/.ready

# Many tests start the command line, which is slow where Python may not write bytecode as it goes.
test: .venv/.ready
	$(BIN)/python -m compileall -q rollgym
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-real: .venv/.ready $(SGLANG_VENV)/.ready
	ROLLGYM_TEST_SERVER=$(SGLANG_VENV) $(BIN)/pytest -m real

test-browser: .venv/.ready
	$(BIN)/pytest -m browser

BASE_IMAGE := localhost/rollgym-test-base

# From Debian's packages, so that no registry is needed.
test-base-image:
	@podman image exists $(BASE_IMAGE) || { \
		archive=$$(mktemp --suffix .tar) && trap 'rm -f "$$archive"' EXIT && \
		mmdebstrap --quiet --variant=apt \
			--include=python3,python3-pytest,python3-pip,python3-venv,git,ca-certificates,procps bookworm "$$archive" && \
		podman import --quiet --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' \
			"$$archive" $(BASE_IMAGE); }

# The tests that look at all of the machine's containers, or at the clock, run alone.
ALONE := $(addprefix tests/containers/test_,engine.py soak.py)
SOAK_EPISODES ?= 200

test-containers: .venv/.ready .venv-harbor/.ready test-base-image
	$(BIN)/pytest -m containers --numprocesses 2 $(addprefix tests/containers/test_,probe.py grade.py shell.py trl.py agent.py)
	ROLLGYM_TEST_EPISODES=$(SOAK_EPISODES) $(BIN)/pytest -m containers $(ALONE)
	.venv-harbor/bin/pytest -m containers tests/containers/test_harbor.py

# Real coding agents, each in a container with no network. CI leaves this out, since they take 2 GB to install.
test-agents: .venv/.ready .agents/.ready $(SGLANG_VENV)/.ready test-base-image
	ROLLGYM_TEST_SERVER=$(SGLANG_VENV) $(BIN)/pytest -m agents

.agents/.ready: examples/terminal/install_agents.sh
	PYTHON=$(PYTHON) $< .agents
	touch $@

benchmark-containers: .venv-harbor/.ready test-base-image
	.venv-harbor/bin/python -m benchmarks.containers

test-verl: .venv-verl/.ready
	.venv-verl/bin/pytest $(addprefix tests/installed/test_verl,.py _settings.py _trainers.py _direct.py)

# Ray reaches for outside addresses when it starts, so it gets a network with nothing but loopback.
LOOPBACK_ONLY := RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0 HF_HUB_OFFLINE=1 \
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh

test-verl-v1: .venv-verl/.ready
	$(LOOPBACK_ONLY) .venv-verl/bin/pytest tests/installed/test_verl_v1.py

test-verl-train: .venv-verl/.ready
	$(LOOPBACK_ONLY) .venv-verl/bin/pytest tests/installed/test_verl_train.py

test-verl-modes: .venv-verl/.ready
	$(LOOPBACK_ONLY) .venv-verl/bin/pytest tests/installed/test_verl_modes.py

test-ray: .venv-verl/.ready
	$(LOOPBACK_ONLY) .venv-verl/bin/pytest tests/installed/test_ray.py tests/installed/test_packing.py

# Needs root, since podman cannot limit containers from a user namespace of this kind.
test-ray-containers: .venv-verl/.ready test-base-image
	$(subst --map-root-user,,$(LOOPBACK_ONLY)) .venv-verl/bin/pytest tests/installed/test_ray_containers.py

benchmark-ray: .venv-verl/.ready
	$(LOOPBACK_ONLY) .venv-verl/bin/python -m benchmarks.cluster

benchmark-verl: .venv-verl/.ready
	$(LOOPBACK_ONLY) .venv-verl/bin/python -m benchmarks.verl_learning

test-slime: .venv-verl/.ready .venv-sglang/.ready
	.venv-verl/bin/pytest tests/installed/test_slime*.py

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --module docs.make_reference
	$(BIN)/lint-imports

# RELEASE names a checkout of 55ec08d, which has no scheduler.
benchmark-scheduling: .venv/.ready $(SGLANG_VENV)/.ready
	ROLLGYM_TEST_SERVER=$(SGLANG_VENV) $(BIN)/python -m benchmarks.scheduling $(RELEASE)

benchmark: .venv/.ready
	$(BIN)/python -m benchmarks.engine

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) --constraint constraints.txt
	$(BIN)/pip install --quiet --editable ".[local,math,mcp,plot,dev]" --constraint constraints.txt
	touch $@

define install-sglang
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(TORCH)
	$(@D)/bin/pip install --quiet --no-deps --requirement $<
	touch $@
endef

.venv-sglang/.ready: tests/real/sglang-0.5.23.txt tests/real/requirements.txt
	$(install-sglang)

.venv-sglang-%/.ready: tests/real/sglang-%.txt tests/real/requirements.txt
	$(install-sglang)

.venv-verl/.ready: pyproject.toml tests/installed/requirements.txt
	$(PYTHON) -m venv .venv-verl
	.venv-verl/bin/pip install --quiet $(TORCH)
	.venv-verl/bin/pip install --quiet --editable . --requirement tests/installed/requirements.txt
	touch $@

.venv-harbor/.ready: pyproject.toml
	$(PYTHON312) -m venv .venv-harbor
	.venv-harbor/bin/pip install --quiet --editable ".[harbor]" harbor==0.25.0 hypothesis pytest pytest-asyncio
	touch $@
