# Every target first builds ./.conda from environment.yml, with the first conda client on PATH.
CONDA := $(firstword $(foreach client,micromamba mamba conda,$(shell command -v $(client))))
BIN := .conda/bin
READY := .conda/.ready
# Packages in the user's own site folder would shadow the environment's.
export PYTHONNOUSERSITE := 1

.PHONY: demo test lint env

demo: $(READY)
	@$(BIN)/gn-plugins demo
	@echo "To have gn-plugins on your PATH: export PATH=\"$(CURDIR)/$(BIN):\$$PATH\""

# conda-forge's Triton needs CUDA. PyPI's interprets and compiles the kernels without a GPU.
test: $(READY)
	$(BIN)/python -m pip install --quiet --root-user-action=ignore 'triton==3.6.*; sys_platform == "linux"'
	$(BIN)/python -m pytest

lint: $(READY)
	$(BIN)/python -m pip install --quiet --root-user-action=ignore import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

env: $(READY)

$(READY): environment.yml setup.py
	@test -n "$(CONDA)" || { echo "This needs micromamba, mamba or conda on PATH." \
		"Install Miniforge (https://github.com/conda-forge/miniforge) and run make again." >&2; exit 1; }
	@echo "Building the environment in .conda with $(notdir $(CONDA)). It takes about 3 GB."
	@rm -rf .conda
	@CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$(CONDA)" env create --quiet --prefix "$(CURDIR)/.conda" --file environment.yml
	@$(BIN)/python -m pip install --quiet --root-user-action=ignore --no-deps --no-build-isolation --editable .
	@touch $@
