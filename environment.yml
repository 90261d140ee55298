name: gn-plugins
channels:
  - conda-forge
  - nodefaults
# For a GPU, the Makefile adds CUDA build strings to pytorch and detectron2, and the lines "For CUDA".
dependencies:
  - python=3.12
  - pytorch=2.10
  - torchvision
  - detectron2=0.6
  - pytorchvideo=0.1.5
  - fvcore
  - av>=17
  - pycocotools>=2.0.11
  - py-opencv=*=headless*
  - safetensors
  - huggingface_hub
  - tensorboard
  - matplotlib-base
  - jinja2
  - networkx
  - python-xxhash
  - tqdm
  - pip
  # Triton compiles its launchers from C, against cuda.h.
  # For CUDA: gcc
  # For CUDA: cuda-cudart-dev
  # For development
  - timm
  - lightning
  - pytest
  - pytest-xdist
  - hypothesis
  - psutil
  - ruff
  - mypy
  # conda-forge's Pillow reads neither HEIC nor AVIF. Later pillow-heif would replace that Pillow.
  - pip:
      - pillow-heif<1.9
      - pillow-avif-plugin>=1.6
      - hotcoco>=1.3
      - onnx
      - onnxruntime
      # For development
      - supervision
