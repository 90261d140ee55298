# Every target first builds ./.conda from environment.yml, with the first conda client on PATH.
CONDA := $(firstword $(foreach client,micromamba mamba conda,$(shell command -v $(client))))
BIN := .conda/bin

# CUDA builds are asked for where there is a driver. On a login node, say CUDA=yes or a version such as
# CUDA=12.9. CUDA=no asks for CPU builds.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -En 's/.*CUDA (UMD )?Version: *([0-9.]*).*/\2/p')
CUDA := $(or $(CONDA_OVERRIDE_CUDA),$(DRIVER),no)
CUDA_WANTED := $(if $(filter yes 1,$(CUDA)),$(or $(DRIVER),12.9),$(filter-out no 0,$(CUDA)))
# A CUDA environment has both marks, so it also serves on a machine without a GPU.
READY := .conda/.ready$(if $(CUDA_WANTED),-cuda)

# Packages in the user's own site folder would shadow the environment's.
export PYTHONNOUSERSITE := 1

.PHONY: demo test test-quick lint docs env

demo: $(READY)
	@$(BIN)/gn-plugins demo

# The tests start many processes, which are faster with cached bytecode and when glibc keeps freed memory.
test test-quick: export PYTHONDONTWRITEBYTECODE :=
test test-quick: export MALLOC_MMAP_THRESHOLD_ := 33554432
test test-quick: export MALLOC_TRIM_THRESHOLD_ := 268435456
test test-quick: export OMP_NUM_THREADS := 1
test-quick: SELECTION := -m "not slow"
# xdist would start the files with the fewest tests last, and those are the slowest.
# conda-forge's Triton needs CUDA. PyPI's interprets and compiles the kernels without a GPU.
test test-quick: $(READY)
	$(BIN)/python -m pip install --quiet --root-user-action=ignore 'triton==3.6.*; sys_platform == "linux"'
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
		--no-loadscope-reorder $(SELECTION)

lint: $(READY)
	$(BIN)/python -m pip install --quiet --root-user-action=ignore import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python -m pip install --quiet --root-user-action=ignore 'mkdocs<2' mkdocs-material 'mkdocstrings[python]'
	$(BIN)/mkdocs build --strict
	@echo "Open build/site/index.html in a browser."

env: $(READY)

$(READY): environment.yml setup.py
	@test -n "$(CONDA)" || { echo "This needs micromamba, mamba or conda on PATH." \
		"Install Miniforge (https://github.com/conda-forge/miniforge) and run make again." >&2; exit 1; }
	@echo "Building the environment in .conda with $(notdir $(CONDA)):" \
		"$(if $(CUDA_WANTED),builds for a driver of CUDA $(CUDA_WANTED),CPU builds of about 3 GB. For a GPU add CUDA=yes)."
	@mkdir -p build
	@sed -E '$(if $(CUDA_WANTED),s/^(  - (pytorch|detectron2)=[0-9.]+)$$/\1.*=*cuda*/; s/^  . For CUDA: /  - /)' \
		environment.yml > build/environment.yml
	@rm -rf .conda
	@CONDA_OVERRIDE_CUDA="$(CUDA_WANTED)" CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
		"$(CONDA)" env create --quiet --prefix "$(CURDIR)/.conda" --file build/environment.yml
	@$(BIN)/python -m pip install --quiet --root-user-action=ignore --no-deps --no-build-isolation --editable .
	@$(if $(CUDA_WANTED),cp tools/triton_tools.pth "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')")
	@$(if $(CUDA_WANTED),$(BIN)/python tools/check_cuda_builds.py)
	@touch .conda/.ready $@
