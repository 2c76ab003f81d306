PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# torchvision needs its own build of torch, so the exporter gets an environment to itself.
EXPORT_VENV ?= build/export-venv
# tritonclient holds back libraries that the others need newer.
CLIENTS_VENV ?= build/clients-venv
# ONNX Runtime's CPU and GPU builds cannot share an environment.
CUDA_VENV ?= build/cuda-venv
# Tests run against one torch release; the extra itself allows a range.
TORCH ?= torch==2.13.0
# The extras that install.sh installs.
INSTALLED_EXTRAS := openvino serve video
# The extras whose lower bounds `make test-oldest` tries.
BOUNDED_EXTRAS := demo openvino serve sim video

PACKAGES := admin agents cli controllers core daemon demo pipeline simulation support web
SYSTEM_PACKAGES := prometheus systemd mosquitto mosquitto-clients fuse3 nftables libfaketime iproute2
FUZZED := tests/core/test_signing.py tests/daemon/commands/test_gate.py \
	tests/daemon/mqtt/test_protocol.py tests/pipeline/protocol/test_wire.py tests/pipeline/protocol/test_codecs.py \
	tests/pipeline/decoding/test_fuzz.py tests/web/test_messages.py tests/web/test_server.py

DEMO := $(VENV)/demo.stamp
DEV := $(VENV)/dev.stamp
EXPORTER := $(EXPORT_VENV)/export.stamp
CLIENTS := $(CLIENTS_VENV)/clients.stamp
CUDA := $(CUDA_VENV)/cuda.stamp
UV := build/uv-venv/bin/uv
RESOLVE := $(UV) pip compile --quiet --no-header --no-annotate --only-binary :all: \
	--python-version 3.11 pyproject.toml

# Many tests mostly wait, so more workers than cores pay. A file stays whole: its tests share daemons.
WORKERS ?= 4
PARALLEL := --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder
WITHOUT_TORCH := $(PARALLEL) -m 'not slow and not torch'
HAVE_OWN_TARGET := tests/boards tests/chaos tests/compat tests/controllers tests/faults \
	tests/service tests/test_packaging.py tests/pipeline/model/test_zoo.py tests/pipeline/engines/test_cuda.py \
	tests/pipeline/test_ultralytics.py tests/web/test_browser.py tests/web/test_clients.py

# ONNX Runtime would report each run to Microsoft.
export ORT_DISABLE_TELEMETRY := 1

##@ Every day
.PHONY: help demo test lint system-packages clean

help: ## List the targets. Most pass ARGS='...' on to their program
	@awk -F ':.*## ' '/^##@/ { print "\n" substr($$0, 5) } \
		/^[a-z].*## / { printf "  %-18s%s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: $(DEMO) ## Two daemons on virtual Pis
	$(BIN)/placerd demo $(ARGS)

test: system-packages lint ## Lint, then all but the slow tests
	$(BIN)/pytest $(PARALLEL) $(ARGS)

lint: $(DEV) build/typecheck ## ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p placerd
	$(BIN)/lint-imports

system-packages: ## Install the Debian packages that the tests use
	@.ci/system-packages $(SYSTEM_PACKAGES)

clean: ## Remove the venvs and all that was built
	rm -rf $(VENV) build dist *.egg-info

##@ Longer checks
.PHONY: test-all test-slow test-oldest test-newest test-compat test-service test-upgrade test-guide
.PHONY: test-ultralytics test-clients test-browser
.PHONY: test-faults test-git-install test-boards test-cortex-a72 test-models test-cuda chaos soak fuzz

test-all: ## Every test that needs no GPU; needs root, and takes hours
	$(MAKE) --keep-going test test-slow test-oldest test-newest test-compat test-faults \
		test-service test-upgrade test-guide test-git-install test-boards test-cortex-a72 \
		test-models test-ultralytics test-clients test-browser chaos fuzz soak
	SUITE=trixie $(MAKE) test-service test-upgrade

test-slow: system-packages $(DEV) ## The slow tests that have no target of their own
	$(BIN)/pytest $(PARALLEL) -m slow $(HAVE_OWN_TARGET:%=--ignore=%) $(ARGS)

test-oldest: system-packages build/oldest-venv/stamp ## Quick tests on Python 3.11 with the oldest libraries allowed
	build/oldest-venv/bin/pytest $(WITHOUT_TORCH) $(ARGS)

test-newest: system-packages newest-venv ## Quick tests on Python 3.13 with the newest libraries
	build/newest-venv/bin/pytest $(WITHOUT_TORCH) $(ARGS)

test-compat: system-packages $(DEV) ## Release 0.1.0 and this code in one cluster
	$(BIN)/pytest -m slow tests/compat $(ARGS)

test-faults: system-packages $(DEV) $(EXPORTER) ## Hostile inputs under real memory limits; needs root
	PLACERD_EXPORT_PYTHON=$(EXPORT_VENV)/bin/python $(BIN)/pytest -m slow tests/faults $(ARGS)

test-service: $(DEV) ## The service under a real systemd; needs root. SUITE=trixie tries Debian 13
	@.ci/system-packages fuse3 debootstrap
	$(BIN)/pytest -m slow tests/service/test_systemd.py $(ARGS)

test-upgrade: $(DEV) ## Upgrades from 0.1.0 and rollbacks, under a real systemd; needs root
	@.ci/system-packages fuse3 debootstrap
	$(BIN)/pytest -m slow tests/service/test_upgrade.py $(ARGS)

test-guide: $(DEV) ## The commands of the README and the two-Pi guide, in containers; needs root
	@.ci/system-packages fuse3 debootstrap iproute2
	$(BIN)/pytest -m slow tests/service/test_guide.py $(ARGS)

test-git-install: system-packages $(DEV) ## The committed tree: pip install from git, and `make demo` in a clone
	$(BIN)/pytest -m slow tests/test_packaging.py $(ARGS)

test-boards: system-packages $(DEV) ## The guard under random loads, and restoring after random kills
	$(BIN)/pytest -m slow -s tests/controllers tests/simulation/test_power_cap.py $(ARGS)

test-cortex-a72: $(DEV) ## The Arm wheels, on an emulated Pi 4 CPU
	@.ci/system-packages $(SYSTEM_PACKAGES) qemu-user-static
	tests/boards/cortex-a72.sh $(VENV) build/cortex-a72
	ARM_PYTHON=$(CURDIR)/build/cortex-a72/python $(BIN)/pytest -m slow tests/boards $(ARGS)

test-models: $(DEV) $(EXPORTER) ## Export real models and split them; needs several GB of disk
	PLACERD_EXPORT_PYTHON=$(EXPORT_VENV)/bin/python $(BIN)/pytest -m slow tests/pipeline/model/test_zoo.py $(ARGS)

test-ultralytics: $(DEV) $(EXPORTER) ## Ultralytics' real exports against its own predictions
	PLACERD_EXPORT_PYTHON=$(EXPORT_VENV)/bin/python $(BIN)/pytest -m slow -s tests/pipeline/test_ultralytics.py $(ARGS)

test-clients: system-packages $(DEV) $(CLIENTS) ## tritonclient, Ultralytics and deepstack-python against a split model
	PLACERD_EXPORT_PYTHON=$(EXPORT_VENV)/bin/python PLACERD_CLIENTS_PYTHON=$(CLIENTS_VENV)/bin/python \
		$(BIN)/pytest -m slow tests/web/test_clients.py $(ARGS)

test-browser: system-packages $(DEV) ## The live page in Chromium. PLACERD_SCREENSHOTS=FOLDER keeps pictures
	@.ci/system-packages chromium
	$(BIN)/pytest -m slow tests/web/test_browser.py $(ARGS)

test-cuda: system-packages $(CUDA) ## A peer on ONNX Runtime's CUDA provider; needs an NVIDIA GPU
	$(CUDA_VENV)/bin/python -m pytest -m slow -s tests/pipeline/engines/test_cuda.py $(ARGS)

chaos: system-packages $(DEV) ## Faults in a running cluster
	$(BIN)/pytest -m slow -s tests/chaos $(ARGS)

soak: system-packages $(DEV) ## Whether memory, threads and descriptors stay flat
	$(BIN)/python -m benchmarks.soak $(ARGS)

fuzz: $(DEV) ## Many more random inputs for the parsers and decoders
	$(BIN)/pytest --hypothesis-profile fuzz --timeout 0 -m hypothesis -k "not fragmentation" $(FUZZED) $(ARGS)

##@ Benchmarks, for a quiet machine
.PHONY: bench-serving
.PHONY: bench-race bench-swaps bench-turns bench-video bench-cameras
.PHONY: bench bench-split bench-codecs bench-idle bench-startup bench-fleet bench-decision
.PHONY: bench-decoding bench-quantize bench-one-board
.PHONY: bench-bursts bench-evaluate bench-learning bench-headroom bench-tables bench-fit

bench: system-packages $(DEV) $(EXPORTER) ## The pipeline against its rivals, and the codecs
	$(if $(ARGS),,$(BIN)/python -m benchmarks.codec_quality --frames 50)
	PLACERD_EXPORT_PYTHON=$(EXPORT_VENV)/bin/python $(BIN)/python -m benchmarks.pipeline $(ARGS)
	$(if $(ARGS),,$(MAKE) -k bench-one-board bench-serving bench-video bench-cameras bench-quantize)

bench-one-board: system-packages $(DEV) $(EXPORTER) ## One node's speed and memory at default settings
	PLACERD_EXPORT_PYTHON=$(EXPORT_VENV)/bin/python $(BIN)/python -m benchmarks.one_board $(ARGS)

bench-split: system-packages $(DEV) ## Only ResNet-18 on two nodes against one
	$(BIN)/python -m benchmarks.pipeline --parts split $(ARGS)

bench-serving: system-packages $(DEV) $(EXPORTER) ## What HTTP, Frigate's socket and the live page cost
	PLACERD_EXPORT_PYTHON=$(EXPORT_VENV)/bin/python $(BIN)/python -m benchmarks.serving $(ARGS)

bench-video: system-packages $(DEV) $(EXPORTER) ## An H.264 file to MQTT, against Ultralytics
	PLACERD_EXPORT_PYTHON=$(EXPORT_VENV)/bin/python $(BIN)/python -m benchmarks.video $(ARGS)

bench-cameras: system-packages $(DEV) $(EXPORTER) ## Eight cameras: shares, cost and motion
	PLACERD_EXPORT_PYTHON=$(EXPORT_VENV)/bin/python $(BIN)/python -m benchmarks.cameras $(ARGS)

bench-race: $(DEV) ## The race of engines and slots: ARGS='MODEL.onnx ...'
	$(BIN)/python -m benchmarks.race $(ARGS)

bench-swaps: system-packages $(DEV) ## Fifty swaps under load: no frame lost, and flat memory
	$(BIN)/python -m benchmarks.swaps $(ARGS)

bench-turns: system-packages $(DEV) ## How fairly two models share a board
	$(BIN)/python -m benchmarks.turns $(ARGS)

bench-lending: system-packages $(DEV) ## What two heads gain by lending; needs two idle cores
	$(BIN)/python -m benchmarks.lending $(ARGS)

bench-lending-simulated: $(DEV) ## Four boards with a bursty camera each, lending and apart
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.lending_simulated $(ARGS)

bench-codecs: $(DEV) ## What each codec saves and costs
	$(BIN)/python -m benchmarks.codec_quality $(ARGS)

bench-decoding: $(DEV) $(EXPORTER) ## What reading a detector's output costs
	PLACERD_EXPORT_PYTHON=$(EXPORT_VENV)/bin/python $(BIN)/python -m benchmarks.decoding

bench-quantize: $(DEV) ## ResNet-18 in int8 on real photographs; downloads 260 MB of Debian packages
	$(BIN)/python -m benchmarks.quantize $(ARGS)

bench-idle: system-packages $(DEV) ## What an idle daemon costs
	$(BIN)/python -m benchmarks.idle $(ARGS)

bench-startup: system-packages $(DEV) ## How soon the commands answer and the daemon is ready
	$(BIN)/python -m benchmarks.startup $(ARGS)

bench-fleet: system-packages $(DEV) ## Many nodes on one broker
	$(BIN)/python -m benchmarks.fleet $(ARGS)

bench-decision: $(DEV) ## The CPU time of a decision
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.decision_time $(ARGS)

bench-evaluate: $(DEV) ## Every policy, in simulation
	$(BIN)/placerd evaluate --seeds 5 --output build/evaluation $(ARGS)

bench-bursts: system-packages $(DEV) ## A bursty camera on two emulated boards, and whether plans settle
	$(BIN)/python -m benchmarks.bursts $(ARGS)

bench-learning: $(DEV) ## Learning on the device, in simulation
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.learning $(ARGS)

bench-headroom: $(DEV) ## What knowing more than a daemon can would gain, in simulation
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.headroom

bench-tables: $(DEV) ## The planner's splits against a measured table: TABLE=FILE
	$(BIN)/python -m benchmarks.split_tables $(TABLE)

bench-fit: $(DEV) ## The simulator's fit to public measurements: DATA=FOLDER
	$(BIN)/python -m benchmarks.fit_simulator $(DATA)

##@ Generated files that are committed
.PHONY: constraints weights dashboard demo-picture page-picture

# torch 2.9.1 is the one that install.sh picks for a Pi. Only what it depends on is pinned here.
constraints: system-packages $(UV) ## Refresh constraints.txt, if the newest libraries pass the tests
	echo '# The versions that install.sh installs. `make constraints` refreshes and tests them.' \
		>build/constraints.txt
	printf 'setuptools\ntorch==2.9.1\n' | $(RESOLVE) - $(INSTALLED_EXTRAS:%=--extra %) \
		--python-platform aarch64-manylinux_2_36 --no-emit-package torch >>build/constraints.txt
	.ci/check-wheels build/uv-venv/bin/pip build/constraints.txt
	for version in 3.11 3.13; do \
		$(call test_venv,build/pinned-venv,$$version,--constraint build/constraints.txt) && \
		build/pinned-venv/bin/pytest $(WITHOUT_TORCH) $(ARGS) || exit 1; \
	done
	cp build/constraints.txt constraints.txt

weights: $(DEV) ## Train agents/dqn.safetensors
	OPENBLAS_NUM_THREADS=1 $(BIN)/placerd train --output build/checkpoints
	cp build/checkpoints/dqn.safetensors agents/dqn.safetensors

dashboard: $(DEV) ## Build monitoring/grafana/placerd.json
	$(BIN)/python monitoring/grafana/build.py

demo-picture: $(DEMO) ## Draw docs/demo.svg from a new run
	$(BIN)/python docs/draw_demo.py

page-picture: $(DEV) ## Take docs/page.png from a new run of the demo
	@.ci/system-packages chromium fonts-inter
	$(BIN)/python docs/draw_page.py

# What the targets above set up for themselves.

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(DEMO): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[demo]'
	@touch $@

$(DEV): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	@touch $@

$(UV):
	$(PYTHON) -m venv build/uv-venv
	build/uv-venv/bin/pip install --quiet uv

# A new venv for the tests, without torch: $(call test_venv,FOLDER,PYTHON VERSION,OPTIONS FOR UV)
test_venv = python=$$(.ci/python $2) && \
	$(UV) venv --quiet --clear --seed --python "$$python" $1 && \
	$(UV) pip install --quiet --python $1 $3 --editable '.[test]'

# Overrides and not constraints, since the demo's broker asks for later releases of a few.
build/oldest-venv/stamp: pyproject.toml | $(UV)
	$(RESOLVE) $(BOUNDED_EXTRAS:%=--extra %) --resolution lowest-direct --no-deps >build/oldest.txt
	$(call test_venv,$(@D),3.11,--override build/oldest.txt)
	@touch $@

# Built each time, since the newest libraries change without any change here.
.PHONY: newest-venv
newest-venv: | $(UV)
	$(call test_venv,build/newest-venv,3.13)

$(EXPORTER):
	$(PYTHON) -m venv $(EXPORT_VENV)
	$(EXPORT_VENV)/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 transformers \
		ultralytics==8.4.190 onnxslim -e '.[export]'
	@touch $@

# It borrows Ultralytics and torch from the exporter's environment.
$(CLIENTS): | $(EXPORTER)
	$(PYTHON) -m venv $(CLIENTS_VENV)
	$(CLIENTS_VENV)/bin/pip install --quiet 'tritonclient[http]' deepstack-python
	realpath $(EXPORT_VENV)/lib/python3*/site-packages \
		>"$$(realpath $(CLIENTS_VENV)/lib/python3*/site-packages)/exporter.pth"
	@touch $@

$(CUDA):
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install --quiet hypothesis pytest pytest-timeout -e .
	$(CUDA_VENV)/bin/pip uninstall --quiet --yes onnxruntime
	$(CUDA_VENV)/bin/pip install --quiet 'onnxruntime-gpu[cuda,cudnn]'
	@touch $@

# mypy and editors cannot follow an editable install's import hook, so they get links instead.
build/typecheck:
	@mkdir -p $@/placerd
	@for package in $(PACKAGES); do ln -s ../../../$$package $@/placerd/; done
