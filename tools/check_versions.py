"""Runs the tests in a new pip environment, with the oldest or newest versions in setup.py.

python tools/check_versions.py oldest --detectron2 ../detectron2

This downloads several GB and compiles detectron2, so it is no part of CI.
What follows -- goes to pytest.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_FOR_TESTS = [
    "pytest",
    "pytest-xdist",
    "hypothesis",
    "psutil",
    "timm",
    "setuptools<81",
    "wheel",
    "ninja",
]
_FOR_TESTS += ["onnx", "onnxruntime"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("versions", choices=["oldest", "newest"])
    parser.add_argument(
        "--detectron2", required=True, help="its source folder, or a git URL as pip takes it"
    )
    parser.add_argument(
        "--python", default=sys.executable, help="the interpreter of the new environment"
    )
    parser.add_argument(
        "--folder", type=Path, help="of the environment; default: build/oldest or build/newest"
    )
    parser.add_argument("pytest", nargs="*")
    arguments = parser.parse_intermixed_args()
    folder = arguments.folder or ROOT / "build" / arguments.versions
    floors = re.findall(r'^ +"([\w-]+)>=([\d.]+)",$', (ROOT / "setup.py").read_text(), re.MULTILINE)
    floors += [("torch", "2.6"), ("torchvision", "0.21")]
    wanted = [
        f"{name}=={floor}" if arguments.versions == "oldest" else name for name, floor in floors
    ]

    python = folder / "bin/python"
    install = [python, "-m", "pip", "install", "--quiet"]
    for command in [
        [arguments.python, "-m", "venv", folder],
        [*install, "--upgrade", *wanted, *_FOR_TESTS],
        [*install, "--no-build-isolation", arguments.detectron2],
        [python, "-m", "pip", "list"],
        [python, "-m", "pytest", *arguments.pytest],
    ]:
        if status := subprocess.run([*map(str, command)], cwd=ROOT).returncode:
            sys.exit(status)


if __name__ == "__main__":
    main()
