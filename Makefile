PYTHON ?= python3
VENV ?= .venv
FUZZ_SECONDS ?= 600
DRAFT ?= $(EAGLE3_SPEC_TEST_DATA)/golden/smollm2-draft
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# eagle3-spec is not installed in the environments of the engines and the trainers.
WITH_SRC := PYTHONPATH=$(abspath src)
export NO_MKDOCS_2_WARNING := 1

.PHONY: env demo test test-install test-slow lint generate examples docs bench fit fuzz engines conformance matrix
.PHONY: trainers served served-sglang served-vllm served-llama.cpp served-probe gpu-check

env: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(READY)
	@scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && trap 'exit 130' INT TERM && \
	$(BIN)/eagle3-spec synth "$$scratch/kimi-k2" --profile kimi-k2-instruct && echo && \
	$(BIN)/eagle3-spec validate "$$scratch/kimi-k2" --profile kimi-k2-instruct --depth forward

test: lint docs
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

test-install: $(READY)
	$(BIN)/pytest -m install

test-slow: $(READY)
	$(BIN)/pytest -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m scripts.generate --check

generate: $(READY)
	$(BIN)/python -m scripts.generate

examples: $(READY)
	$(BIN)/python -m scripts.examples

docs: $(READY)
	$(BIN)/mkdocs build --strict

engines: $(READY) $(VENV)-conformance/.ready
	$(WITH_SRC) $(VENV)-conformance/bin/python -m derive.flags $(ONLY)
	$(WITH_SRC) $(VENV)-conformance/bin/python -m conformance.parser_answers
	$(BIN)/python -m derive.run $(ONLY)
	$(WITH_SRC) $(VENV)-conformance/bin/python -m conformance.block_facts

# The engines require a newer torch and GPU kernels. We need neither, so pip installs them without their dependencies.
$(VENV)-conformance/.ready: conformance/requirements.txt src/eagle3_spec/facts/releases.json
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps --requirement $< $$($(@D)/bin/python -m conformance.releases)
	touch $@

LLAMA_CPP := .wheels/llama.cpp-f5e6915c2
$(LLAMA_CPP): | $(READY)
	$(BIN)/python -m derive.wheels llama.cpp f5e6915c2

$(LLAMA_CPP)/build/bin/llama-server: | $(LLAMA_CPP)
	sh conformance/build_llamacpp.sh $(LLAMA_CPP)

conformance: $(VENV)-conformance/.ready $(LLAMA_CPP)
	LLAMA_CPP=$(abspath $(LLAMA_CPP)) $(WITH_SRC) $(<D)/bin/python -m conformance.run $(ONLY)

matrix: $(VENV)-conformance/.ready $(LLAMA_CPP)
	LLAMA_CPP=$(abspath $(LLAMA_CPP)) $(WITH_SRC) $(<D)/bin/python -m conformance.matrix $(ONLY)

$(VENV)-trainers/.ready: conformance/trainers.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps --requirement $<
	touch $@

trainers: $(VENV)-trainers/.ready $(READY)
	$(WITH_SRC) LOGURU_LEVEL=ERROR $(<D)/bin/python -m conformance.trainers $(ONLY)
	LOGURU_LEVEL=ERROR $(<D)/bin/python -m conformance.journey $(BIN)/eagle3-spec $(ONLY)

served: served-sglang served-vllm served-llama.cpp served-probe
served-llama.cpp: $(LLAMA_CPP)/build/bin/llama-server
served-sglang served-vllm served-llama.cpp: served-%: $(READY) $(VENV)-conformance/.ready
	LLAMA_CPP=$(abspath $(LLAMA_CPP)) $(BIN)/python -m conformance.served $* $(VENV)-conformance/bin "$(DRAFT)"

served-probe: $(READY) $(VENV)-conformance/.ready
	$(BIN)/python -m conformance.probe_server $(VENV)-conformance/bin "$(DRAFT)" $(ONLY)

fit: $(READY)
	$(BIN)/python -m scripts.fit_speedups --write

fuzz: $(READY)
	$(BIN)/pip install --quiet atheris
	for parser in header pickle json gguf; do $(BIN)/python -m scripts.fuzz $$parser -max_total_time=$(FUZZ_SECONDS) || exit; done

# This builds no environment, because a GPU machine may be offline and has its own torch.
# It uses .venv if that exists and PYTHON is not set.
gpu-check:
	@$(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(READY))),$(BIN)/python,$(PYTHON)) scripts/gpu_check.py $(if $(DEVICE),--device $(DEVICE))

bench: $(READY)
	$(BIN)/python -m benchmarks.run $(ONLY)
