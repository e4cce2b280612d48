MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
KAFKA_PORT ?= 9092
RELEASE ?= 920afdb
BIN := .venv/bin
UV := $(shell command -v uv || echo .tools/uv/bin/uv)
PYTHON ?= $(or $(wildcard $(BIN)/python),python3)
SOURCES := . kernels services/engine services/gateway shared
PROTOS := $(wildcard shared/proto/tailrace_shared/v1/*.proto)

.PHONY: install serve kafka test chaos soak upgrade-check record-release host-bench gpu-check \
	install-check wheels lint format proto docs constraints

install: .venv/installed

serve: install
	$(BIN)/tailrace serve $(MODEL) $(ARGS)

kafka: install
	$(BIN)/python -m ops.kafka $(KAFKA_PORT)

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

chaos: install
	$(BIN)/python -m tests.load.chaos $(ARGS)
	$(BIN)/python -m tests.load.exactly_once

soak: install
	$(BIN)/python -m tests.load.soak

upgrade-check: install .tools/release-$(RELEASE)/installed
	$(BIN)/python -m tests.release.upgrade $(RELEASE) $(ARGS)

record-release: install .tools/release-$(RELEASE)/installed
	$(BIN)/python -m tests.release.record $(RELEASE)

host-bench: install .tools/release-$(RELEASE)/installed
	$(BIN)/python -m tests.release.host_step $(RELEASE)

# A GPU host may have no network, so this installs nothing.
gpu-check:
	PYTHONPATH=$(subst $() ,:,$(abspath $(SOURCES)))$${PYTHONPATH:+:$$PYTHONPATH} \
		$(PYTHON) -m tests.gpu $(ARGS)

wheels: install
	$(BIN)/python -m ops.wheels $(ARGS)

install-check: install
	$(BIN)/python -m tests.release.installs

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: install
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

proto: install
	$(BIN)/python -m grpc_tools.protoc -I shared/proto --python_out=shared --pyi_out=shared $(PROTOS)
	$(BIN)/python -m grpc_tools.protoc -I shared/proto --grpc_python_out=shared \
		$(filter %/inference.proto,$(PROTOS))

docs: install
	$(BIN)/python -m tailrace.vllm_flags.manual > docs/vllm-flags.md

constraints: | $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --extra dev --no-annotate --no-header \
		pyproject.toml -o constraints.txt

.venv/installed: pyproject.toml constraints.txt $(wildcard kernels/csrc/*.* kernels/csrc/*/*.*) | $(UV)
	test -x $(BIN)/python || $(UV) venv --python '>=3.11' .venv
	$(UV) pip install --python $(BIN)/python --constraints constraints.txt \
		--compile-bytecode --reinstall-package tailrace --editable '.[dev]'
	touch $@

# A released commit, with its own kernels and the versions that it pinned.
.tools/release-%/installed: | .venv/installed $(UV)
	rm -rf $(@D)
	mkdir -p $(@D)/source
	git archive --output $(@D)/source.tar $*
	tar -xf $(@D)/source.tar -C $(@D)/source
	$(UV) venv --quiet --python $(BIN)/python $(@D)/venv
	$(UV) pip install --quiet --python $(@D)/venv/bin/python \
		--constraints $(@D)/source/constraints.txt $(@D)/source
	touch $@

# pip's --target needs no venv module, and a venv needs no system pip: one of the two is there.
.tools/uv/bin/uv:
	python3 -m pip install --quiet --target .tools/uv uv \
		|| { python3 -m venv .tools/uv && .tools/uv/bin/pip install --quiet uv; }
