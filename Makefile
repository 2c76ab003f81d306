PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := agents cli controllers core daemon demo pipeline simulation
SYSTEM_PACKAGES := prometheus systemd mosquitto mosquitto-clients fuse3 nftables libfaketime iproute2
# Tests run against one torch release; the extra itself allows a range.
TORCH ?= torch==2.13.0
# ONNX Runtime would report each run to Microsoft.
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo demo-picture test lint system-packages clean

demo: $(VENV)/demo.stamp
	$(BIN)/placerd demo $(ARGS)

demo-picture: $(VENV)/demo.stamp
	$(BIN)/python docs/draw_demo.py

test: system-packages lint
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/dev.stamp build/typecheck
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p placerd
	$(BIN)/lint-imports

# torchvision needs its own build of torch, so the exporter gets an environment to itself.
EXPORT_VENV ?= build/export-venv
.PHONY: test-models bench-codecs
test-models: $(VENV)/dev.stamp $(EXPORT_VENV)/export.stamp
	PLACERD_EXPORT_PYTHON=$(EXPORT_VENV)/bin/python $(BIN)/pytest -m slow tests/pipeline/test_zoo.py $(ARGS)

$(EXPORT_VENV)/export.stamp:
	$(PYTHON) -m venv $(EXPORT_VENV)
	$(EXPORT_VENV)/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 transformers -e '.[export]'
	@touch $@

bench-codecs: $(VENV)/dev.stamp
	$(BIN)/python -m benchmarks.codec_quality $(ARGS)

.PHONY: bench bench-split
bench: system-packages $(VENV)/dev.stamp $(EXPORT_VENV)/export.stamp
	PLACERD_EXPORT_PYTHON=$(EXPORT_VENV)/bin/python $(BIN)/python -m benchmarks.pipeline $(ARGS)

bench-split: system-packages $(VENV)/dev.stamp
	$(BIN)/python -m benchmarks.pipeline --parts split $(ARGS)

.PHONY: test-boards test-cortex-a72 bench-idle
test-boards: system-packages $(VENV)/dev.stamp
	$(BIN)/pytest -m slow -s tests/controllers $(ARGS)

test-cortex-a72: $(VENV)/dev.stamp
	@.ci/system-packages $(SYSTEM_PACKAGES) qemu-user-static
	tests/boards/cortex-a72.sh $(VENV) build/cortex-a72
	ARM_PYTHON=$(CURDIR)/build/cortex-a72/python $(BIN)/pytest -m slow tests/boards $(ARGS)

bench-idle: system-packages $(VENV)/dev.stamp
	$(BIN)/python -m benchmarks.idle $(ARGS)

.PHONY: chaos soak fuzz bench-fleet
chaos: system-packages $(VENV)/dev.stamp
	$(BIN)/pytest -m slow -s tests/chaos $(ARGS)

soak: system-packages $(VENV)/dev.stamp
	$(BIN)/python -m benchmarks.soak $(ARGS)

FUZZED := tests/core/test_signing.py tests/daemon/test_command_gate.py \
	tests/daemon/test_protocol.py tests/pipeline/test_wire.py tests/pipeline/test_codecs.py
fuzz: $(VENV)/dev.stamp
	$(BIN)/pytest --hypothesis-profile fuzz --timeout 0 -m hypothesis $(FUZZED) $(ARGS)

bench-fleet: system-packages $(VENV)/dev.stamp
	$(BIN)/python -m benchmarks.fleet $(ARGS)

# These two boot containers, so they need root. SUITE=trixie tries the next Debian.
.PHONY: test-service test-guide dashboard bench-startup
test-service: $(VENV)/dev.stamp
	@.ci/system-packages fuse3 debootstrap
	$(BIN)/pytest -m slow tests/service/test_systemd.py $(ARGS)

test-guide: $(VENV)/dev.stamp
	@.ci/system-packages fuse3 debootstrap iproute2
	$(BIN)/pytest -m slow tests/service/test_guide.py $(ARGS)

bench-startup: system-packages $(VENV)/dev.stamp
	$(BIN)/python -m benchmarks.startup $(ARGS)

dashboard: $(VENV)/dev.stamp
	$(BIN)/python monitoring/grafana/build.py

.PHONY: test-git-install
test-git-install: system-packages $(VENV)/dev.stamp
	$(BIN)/pytest -m slow tests/test_packaging.py $(ARGS)

system-packages:
	@.ci/system-packages $(SYSTEM_PACKAGES)

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[demo]'
	@touch $@

$(VENV)/dev.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	@touch $@

# mypy and editors cannot follow an editable install's import hook, so they get links instead.
build/typecheck:
	@mkdir -p $@/placerd
	@for package in $(PACKAGES); do ln -s ../../../$$package $@/placerd/; done

.PHONY: bench-evaluate bench-fit
bench-evaluate: $(VENV)/dev.stamp
	$(BIN)/placerd evaluate --output build/evaluation $(ARGS)

bench-fit: $(VENV)/dev.stamp
	$(BIN)/python -m benchmarks.fit_simulator $(DATA)

.PHONY: bench-decision bench-tables
bench-decision: $(VENV)/dev.stamp
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.decision_time $(ARGS)

bench-tables: $(VENV)/dev.stamp
	$(BIN)/python -m benchmarks.split_tables $(TABLE)

.PHONY: weights bench-learning
weights: $(VENV)/dev.stamp
	OPENBLAS_NUM_THREADS=1 $(BIN)/placerd train --output build/checkpoints
	cp build/checkpoints/dqn.safetensors agents/dqn.safetensors

bench-learning: $(VENV)/dev.stamp
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.learning $(ARGS)
