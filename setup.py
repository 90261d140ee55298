from pathlib import Path

from setuptools import find_packages, setup

CONFIG_FOLDERS = sorted(path.name for path in Path("configs").iterdir() if path.is_dir())

setup(
    name="gn-plugins",
    version="0.4.0",
    description="Group Normalization for detectron2 and pytorchvideo",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=[
        *find_packages(include=["gn_plugins*"]),
        *(f"gn_plugins.configs.{name}" for name in CONFIG_FOLDERS),
    ],
    package_dir={"gn_plugins.configs": "configs"},
    package_data={"": ["*.yaml", "*.j2"]},
    # detectron2 is not on PyPI. It brings the rest, such as fvcore, matplotlib and TensorBoard.
    # tools/check_versions.py tests the oldest and the newest of these.
    install_requires=[
        # A floor, or torchvision's own pin, would let pip replace the torch that detectron2 was
        # compiled for. The command names a torch that is too old, and a missing torchvision.
        "torch",
        "pytorchvideo>=0.1.5",
        "av>=17",
        "opencv-python-headless>=4.10.0.84",
        "pillow>=11.1",
        "pillow-heif>=1.1",
        "pillow-avif-plugin>=1.6",
        "pycocotools>=2.0.11",
        "hotcoco>=1.3",
        "safetensors>=0.4.5",
        "huggingface_hub>=0.34",
        "jinja2>=3.1",
        "networkx>=3",
        "xxhash>=3.4",
    ],
    extras_require={"onnx": ["onnx>=1.17", "onnxruntime>=1.20"]},
    entry_points={"console_scripts": ["gn-plugins = gn_plugins.cli:main"]},
)
