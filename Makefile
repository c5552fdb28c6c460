PYTHON ?= python3
TORCH ?= torch==2.14.1 torchvision==0.29.1
# Point pip at PyTorch's CPU wheels to get the kind of build that people without a GPU have.
CPU_TORCH ?= torch==2.13.0
OUT ?= recordings
SOURCE = PYTHONPATH=$(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH)) $(PYTHON)

.PHONY: demo test test-cpu-build test-gpu lint

demo: .venv/.core
	.venv/bin/trainprobe fit --gpu t4 examples/resnet50.py --batch-size 32

# The virtual GPU patches torch for good, so its tests run in a process of their own.
test: .venv/.dev
	.venv/bin/pytest -q tests/gpu/device
	OMP_NUM_THREADS=1 .venv/bin/pytest -q -n 2 --dist loadfile

test-cpu-build: .venv-cpu/.ready
	.venv-cpu/bin/python -c "import torch; print('torch', torch.__version__)"
	.venv-cpu/bin/pytest -q tests/gpu/device

# On a machine with a GPU, in the environment that is already there. Every step runs, and any can
# fail it. RECORD names some of the recordings, and ONLY some of the tests.
test-gpu:
	@status=0; \
	$(PYTHON) benchmarks/real_gpu.py $(OUT) $(RECORD) || status=1; \
	$(SOURCE) -m trainprobe calibrate --device cuda --force $(QUICK) --output $(OUT)/card.toml || status=1; \
	TRAINPROBE_CARD=$(abspath $(OUT))/card.toml $(SOURCE) -m pytest -q -s tests/real_gpu -k "$(ONLY)" || status=1; \
	exit $$status

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q $(TORCH)
	.venv/bin/pip install -q -e .
	touch $@

# Accelerate imports DeepSpeed wherever it finds it, so only the tests of ZeRO are shown it.
.venv/.dev: .venv/.core requirements-dev.txt
	.venv/bin/pip install -q $(TORCH) -e ".[onnx]" -r requirements-dev.txt
	.venv/bin/pip install -q --no-deps --upgrade --target .venv/apart/site-packages deepspeed
	touch $@

.venv-cpu/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-cpu
	.venv-cpu/bin/pip install -q $(CPU_TORCH) numpy pytest
	.venv-cpu/bin/pip install -q -e .
	touch $@
