name: gn-plugins
channels:
  - conda-forge
  - nodefaults
# No build string is named for pytorch or detectron2, so a machine with a GPU gets CUDA builds.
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
  - tqdm
  - pip
  # For development
  - timm
  - pytest
  - hypothesis
  - psutil
  - ruff
  - mypy
