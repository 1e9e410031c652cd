# Every target sets itself up in .venv. To use an environment of your own instead:
#   make test PYTHON=python
ifeq ($(origin PYTHON),command line)
RUNTIME :=
DEV :=
else
PYTHON := .venv/bin/python
RUNTIME := .venv/.runtime
DEV := .venv/.dev
endif

.PHONY: demo demo-chat test test-slow lint install soak profile baselines dry-run bench gpu-check gpu-stub gpu-values

install: $(DEV)

demo: $(RUNTIME)
	$(PYTHON) -m minilm pretrain --config train/demo.yaml --out_dir out-demo --overwrite $(ARGS)
	$(PYTHON) -m minilm generate out-demo --prompt 'def read(self,' --seed 0 --temperature 0.7
	$(PYTHON) -m minilm generate out-demo --prompt 'class Parser:' --seed 1 --temperature 0.7

demo-chat: $(RUNTIME)
	@test -d out-demo/checkpoints || $(MAKE) demo ARGS=
	$(PYTHON) train/docstring_chats.py out-demo-chats.jsonl
	$(PYTHON) -m minilm sft --config train/demo-chat.yaml --out_dir out-demo-chat --overwrite $(ARGS)
	$(PYTHON) -m minilm chat out-demo-chat --temperature 0 --prompt 'What does shutil.rmtree do?'
	$(PYTHON) -m minilm chat out-demo-chat --temperature 0 --prompt 'What is statistics.median?'

test: $(DEV)
	$(PYTHON) -m pytest -q -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(DEV)
	$(PYTHON) -m pytest -q -n 2 --dist worksteal -m slow $(ARGS)

lint: $(DEV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -m mypy --platform win32 --cache-dir .win32_cache --no-warn-unused-ignores minilm
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command as lint; lint()'

# RANKS=2 profiles two processes under torchrun.
profile: $(RUNTIME)
	$(PYTHON) $(if $(RANKS),-m torch.distributed.run --standalone --nproc_per_node $(RANKS)) -m minilm profile $(ARGS)

SEVEN_B := --preset qwen2.5-7b --world_size 8 --parallel fsdp --batch_size 2 --target a100-80
dry-run: $(RUNTIME)
	$(PYTHON) -m minilm pretrain --dry_run $(SEVEN_B) --recompute none $(ARGS) || test $$? = 1
	$(PYTHON) -m minilm pretrain --dry_run $(SEVEN_B) --recompute full $(ARGS)

bench: $(DEV)
	@$(PYTHON) -m bench.speed $(ARGS)

# Takes a Python that is ready if there is one, since a rented machine may be offline.
READY := -c 'import torch, transformers, tokenizers, einops, safetensors, yaml, tqdm, cloudpickle'
gpu-check:
	@for python in $(PYTHON) $(if $(DEV),python3); do \
	  if command -v $$python >/dev/null && $$python $(READY); then exec $$python -m bench.gpu_check $(ARGS); fi; \
	done; \
	$(MAKE) install && $(PYTHON) -m bench.gpu_check $(ARGS)

# It makes an environment of its own, with a CUDA build of PyTorch, in ~/.cache/stub-cuda or $STUB_HOME.
gpu-stub:
	@python3 -m bench.stub $(ARGS)

# It installs Triton apart from .venv, in ~/.cache/minilm-values or $VALUES_HOME.
gpu-values: $(RUNTIME)
	@$(PYTHON) -m bench.values $(ARGS)

# Records again the curves that tests/trainer/test_curves.py holds the code to.
baselines: $(DEV)
	$(PYTHON) -m tests.trainer.test_curves

soak: $(DEV)
	$(PYTHON) bench/soak.py $(ARGS)

.venv/.runtime: pyproject.toml constraints.txt
	python3 -m venv .venv
	.venv/bin/python -m pip install -q -c constraints.txt -e .
	touch $@

.venv/.dev: .venv/.runtime
	.venv/bin/python -m pip install -q -c constraints.txt -e '.[dev]'
	touch $@
