"""The arguments of each command. Each ``add_*`` function adds its own to an ArgumentParser."""

from argparse import Action, ArgumentParser, Namespace
from pathlib import Path

_DATA_HELP = (
    "a COCO, YOLO, VOC, labelme or VIA export, class folders, a file list or a registered dataset"
)
_RUN_HELP = "a run's folder or checkpoint, or a config with --weights"


class StoreOnce(Action):
    """Refuses a flag that is given twice, of which argparse would drop the first in silence."""

    is_given = False

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, value: object, flag: str | None = None
    ) -> None:
        # Messages offer --weights "" as an addition to a command that has weights.
        if flag is not None and self.is_given and value != "":
            parser.error(f"{flag} is given twice")
        self.is_given = True
        setattr(namespace, self.dest, value)


def add_train(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config",
        nargs="?",
        metavar="CONFIG",
        help="a YAML or Python config, such as quick/mask_rcnn_gn.yaml "
        "(default: chosen for the data)",
    )
    parser.add_argument(
        "--train", action="append", metavar="DATA", help=f"{_DATA_HELP}; repeat it to join several"
    )
    parser.add_argument("--val", metavar="DATA", help="the validation data")
    parser.add_argument(
        "--out", metavar="RUN", help="the run's folder (default: the config's OUTPUT_DIR)"
    )
    parser.add_argument(
        "--resume", action="store_true", help="continue from the newest checkpoint in RUN"
    )
    parser.add_argument(
        "--epochs", type=float, help="passes over the data; the schedule is rescaled to fit"
    )
    parser.add_argument(
        "--minutes", type=float, help="how long the run may take; the schedule is rescaled to fit"
    )
    parser.add_argument(
        "--gn", action="store_true", help="change the config's norms and heads to the GN paper's"
    )
    _add_model(parser)
    _add_launch(parser)


def add_eval(parser: ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", metavar="RUN|CONFIG", help=_RUN_HELP)
    parser.add_argument("--val", metavar="DATA", help=_DATA_HELP)
    parser.add_argument("--out", metavar="DIR", help="where results.json goes (default: RUN)")
    parser.add_argument(
        "--predictions",
        type=Path,
        metavar="FILE",
        help="evaluate this COCO results file instead of a model",
    )
    _add_model(parser)
    _add_launch(parser)


def add_predict(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="RUN", help=_RUN_HELP)
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="files, folders or a dataset; then KEY VALUE pairs",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="where results and pictures go")
    parser.add_argument(
        "--threshold",
        type=float,
        help="the minimum score to draw (default: the one with the best validation F1, or 0.5)",
    )
    parser.add_argument(
        "--tile",
        type=int,
        metavar="PIXELS",
        help="cut images into overlapping tiles of this size; 0 keeps them whole",
    )
    parser.add_argument(
        "--labels",
        choices=("yolo", "voc", "labelme", "coco"),
        help="also write annotations in this format",
    )
    parser.add_argument(
        "--timeline",
        action="store_true",
        help="write a video classifier's timeline for short videos too",
    )
    parser.add_argument(
        "--no-pictures", dest="pictures", action="store_false", help="write only the predictions"
    )
    _add_model(parser)


def add_export(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="RUN", help=_RUN_HELP)
    parser.add_argument(
        "--format",
        required=True,
        choices=("onnx", "torch", "detectron2", "hub"),
        help="what will run the model",
    )
    parser.add_argument(
        "--out", type=_expanded, required=True, metavar="DIR", help="a new or empty folder"
    )
    parser.add_argument(
        "--threshold",
        type=float,
        help="the minimum score that a detector returns (default: the config's)",
    )
    parser.add_argument(
        "--precision",
        choices=("fp32", "fp16", "int8"),
        default="fp32",
        help="that of an ONNX file's convolutions (default fp32)",
    )
    parser.add_argument(
        "--check-on",
        metavar="DATA",
        help="files on which to compare the export with the trained model "
        "(default: the run's data)",
    )
    _add_model(parser)
    _add_options(parser, "config settings, e.g. INPUT.MIN_SIZE_TEST 640")


def add_check(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=_DATA_HELP)
    parser.add_argument(
        "--out",
        type=_expanded,
        metavar="FILE.png",
        help="draw sample images with their labels into this .png or .jpg file",
    )
    parser.add_argument(
        "--as-coco",
        type=_expanded,
        metavar="FILE.json",
        help="write the boxes and masks, as they were read, in COCO's format",
    )
    _add_root(parser)


def add_convert(parser: ArgumentParser) -> None:
    parser.add_argument(
        "weights",
        metavar="RUN|WEIGHTS",
        help="a BN model: a run, a file, or hf://timm/resnet50.tv_in1k",
    )
    parser.add_argument("--config", help="the BN model's config, for weights that come without one")
    parser.add_argument(
        "--calibrate",
        required=True,
        metavar="DATA",
        help="a folder of images or videos, or a dataset; labels are not used",
    )
    parser.add_argument(
        "--out",
        type=_expanded,
        required=True,
        metavar="NEW_RUN|FILE.pth",
        help="a folder for the whole model, "
        "or a .pth file for a ResNet that stock detectron2 loads",
    )
    parser.add_argument(
        "--min-agreement",
        type=float,
        metavar="A",
        help="fail if the GN model's agreement with the BN model is lower, "
        "from 0 to 1 (default 0.8)",
    )
    _add_reading(parser)
    _add_options(parser, "e.g. INPUT.MIN_SIZE_TEST 600")


def add_study(parser: ArgumentParser) -> None:
    parser.add_argument(
        "name", metavar="NAME", help="batch-size, clips, norms, groups, features or init"
    )
    parser.add_argument(
        "--out",
        type=_expanded,
        required=True,
        metavar="DIR",
        help="the study's folder; the same command resumes it",
    )
    parser.add_argument(
        "--train",
        metavar="DATA",
        help="class folders, a file list or a table; batch-size and clips need it, "
        "and the others default to shapeset",
    )
    parser.add_argument(
        "--val", metavar="DATA", help="the validation data (default: a fifth of --train, held out)"
    )
    _add_reading(parser)
    parser.add_argument(
        "--seeds",
        type=int,
        default=3,
        metavar="N",
        help="how many seeds to train each variant with (default 3)",
    )
    parser.add_argument(
        "--jobs",
        type=int,
        metavar="N",
        help="runs at a time (default: one for each GPU, or else each core)",
    )
    _add_options(parser, "config settings for every run")


def add_report(parser: ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="folders from train or eval"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE.html", help="the page to write"
    )
    parser.add_argument(
        "--val",
        metavar="DATA",
        help="the COCO file to take pictures from, if a run does not know where it is",
    )
    _add_root(parser)


def add_demo(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=_expanded, default="output/demo", metavar="DIR", help="default: output/demo"
    )
    _add_options(parser, "config settings for both runs")


def add_imports(parser: ArgumentParser) -> None:
    """Adds --import, which every command has, to ``parser``. Its values are in ``imports``."""
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE|FILE.py",
        help="import a file or module that registers your own models, datasets or hooks",
    )


def _add_root(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--root",
        metavar="DIR",
        help="the folder of the images or videos, if they are not next to DATA",
    )


def _add_reading(parser: ArgumentParser) -> None:
    _add_root(parser)
    parser.add_argument("--skip-bad", action="store_true", help="skip missing or unreadable files")


def _add_model(parser: ArgumentParser) -> None:
    _add_reading(parser)
    parser.add_argument(
        "--weights",
        metavar="W",
        help="a weights file, a run folder, or a catalog://, detectron2:// or hf:// name",
    )


def _add_launch(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--num-gpus",
        type=int,
        default=1,
        metavar="N",
        help="how many GPUs to use, with one process each (default 1)",
    )
    _add_options(parser, "config settings, e.g. SOLVER.MAX_ITER 500")


def _add_options(parser: ArgumentParser, text: str) -> None:
    parser.add_argument("options", nargs="*", metavar="KEY VALUE", help=text)


def _expanded(word: str) -> Path:
    return Path(word).expanduser()
