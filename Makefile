# Each target makes its own virtual environment. `make test TORCH=2.11.0` takes another torch.
PYTHON ?= python3
TORCH ?= 2.13.0

DEMO := .venv-demo-$(TORCH)
DEV := .venv-dev-$(TORCH)
BENCH := .venv-bench-$(TORCH)
FLOORS := .venv-floors-$(TORCH)
TRAINER_FLOORS := .venv-floors-trainers-$(TORCH)

# The tests that lean most on other libraries.
FLOOR_TESTS := $(addprefix tests/,private/test_private.py private/test_private_libraries.py model/test_diffusers.py model/test_quantized.py \
	model/test_huggingface.py runtime/losses/test_losses_huggingface.py launch/test_ray.py \
	$(addprefix checkpoint/test_,folders.py weights.py pretrained.py checkpoints.py) cli/test_data.py cli/test_command.py)

.PHONY: demo test gpu-check lint floors differential bench clean

demo: $(DEMO)/ready
	$(DEMO)/bin/stagewise demo

# tests/gpu runs apart, since the simulated device would change what the other tests see. pytest's status is 5 when
# ARGS selects nothing, which is fine for one of the two parts.
test: PYTEST = $(DEV)/bin/python -m pytest -n 2 --dist worksteal
test: $(DEV)/ready
	$(PYTEST) --part=cpu $(ARGS); cpu=$$?; \
	$(DEV)/bin/python tests/helpers/simulated_cuda --if-possible $(PYTEST) --part=gpu $(ARGS); gpu=$$?; \
	case $$cpu,$$gpu in 0,0 | 0,5 | 5,0) ;; *) exit 1 ;; esac

# It installs nothing, so that it runs without a network: PYTHON must have a CUDA build of torch and the `dev` extra.
gpu-check:
	$(PYTHON) tests/gpu/check.py $(ARGS)

lint: $(DEV)/ready
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

floors: $(FLOORS)/ready $(TRAINER_FLOORS)/ready
	$(FLOORS)/bin/python -m pytest $(FLOOR_TESTS) -k 'not resnet and not t5-small and not busy_cluster' $(ARGS)
	$(TRAINER_FLOORS)/bin/python -m pytest tests/integrations tests/private/test_private_trainers.py \
		tests/cli/test_records.py tests/cli/test_recipes.py $(ARGS)

differential: $(BENCH)/peers
	PATH="$(CURDIR)/$(BENCH)/bin:$$PATH" python -m pytest -o addopts= tests/differential $(ARGS)

bench: $(BENCH)/peers
	PATH="$(CURDIR)/$(BENCH)/bin:$$PATH" torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
		benchmarks/compare.py --chart docs/speed.svg $(ARGS)
	PATH="$(CURDIR)/$(BENCH)/bin:$$PATH" torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
		benchmarks/jobs.py
	PATH="$(CURDIR)/$(BENCH)/bin:$$PATH" torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
		benchmarks/trainers.py
	$(BENCH)/bin/python benchmarks/padding.py

clean:
	rm -rf .venv-* build dist

$(BENCH)/peers: $(BENCH)/ready
	$(BENCH)/bin/pip install --quiet setuptools wheel pytest pytest-timeout
	DS_BUILD_OPS=0 $(BENCH)/bin/pip install --quiet --no-build-isolation deepspeed==0.20.3 fairscale==0.4.13
	touch $@

$(TRAINER_FLOORS)/ready: PART := trainers
$(TRAINER_FLOORS)/ready: MORE := schedulefree
$(FLOORS)/ready $(TRAINER_FLOORS)/ready: pyproject.toml tests/floors.py
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python tests/floors.py $(PART) > $(@D)/floors.txt
	$(@D)/bin/pip install --quiet torch==$(TORCH)
	$(@D)/bin/pip install --quiet --requirement $(@D)/floors.txt --editable . pytest pytest-timeout $(MORE)
	touch $@

$(DEV)/ready: EXTRAS := [dev]
$(BENCH)/ready: EXTRAS := [lora,trl]
$(DEMO)/ready $(DEV)/ready $(BENCH)/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==$(TORCH)
	$(@D)/bin/pip install --quiet --editable '.$(EXTRAS)'
	touch $@
