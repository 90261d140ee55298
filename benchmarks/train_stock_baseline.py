"""Trains stock detectron2's Mask R-CNN with frozen BN, to compare a run without a config with.

It gets the run's own sizes, anchors, widths and box loss, so that only what detectron2 lacks
differs: GN, the optimizer, the backbone's own rate, the zoom and how the box head is trained.
gn_plugins only reads the pre-trained file. Both data files are COCO annotations.
"""

import argparse
import tempfile
import time
from pathlib import Path

import yaml
from detectron2.config import get_cfg
from detectron2.data import DatasetMapper, build_detection_test_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.data.transforms import Resize
from detectron2.engine import DefaultTrainer
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.modeling.backbone import ResNet

from gn_plugins.config import flatten
from gn_plugins.engine.checkpoint import read_weights

SHARED = (
    "MODEL.",
    "INPUT.",
    "TEST.DETECTIONS",
    "DATALOADER.",
    "SOLVER.IMS_PER_BATCH",
    "SOLVER.LR_SCHEDULER",
)
STOCK = {
    "MODEL.META_ARCHITECTURE": "GeneralizedRCNN",
    "MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone",
    "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "MODEL.ROI_MASK_HEAD.NAME": "MaskRCNNConvUpsampleHead",
    "MODEL.RESNETS.NORM": "FrozenBN",
    **{f"MODEL.{part}.NORM": "" for part in ("FPN", "ROI_BOX_HEAD", "ROI_MASK_HEAD")},
    "MODEL.WEIGHTS": "",
    "INPUT.RANDOM_FLIP": "none",
    "DATALOADER.ASPECT_RATIO_GROUPING": False,
    "DATASETS.TRAIN": ("train",),
    "SOLVER.CHECKPOINT_PERIOD": 10**9,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the config.yaml of the run to compare with")
    for name in ("train", "val"):
        parser.add_argument(f"--{name}", nargs=2, required=True, metavar=("JSON", "IMAGES"))
    parser.add_argument("--weights", default="hf://timm/resnet18.tv_in1k")
    parser.add_argument(
        "options", nargs="*", metavar="KEY VALUE", help="such as SOLVER.BASE_LR and SOLVER.MAX_ITER"
    )
    arguments = parser.parse_intermixed_args()
    for name in ("train", "val"):
        register_coco_instances(name, {}, *getattr(arguments, name))

    cfg, weights = get_cfg(), read_weights(arguments.weights)
    run, known = flatten(yaml.safe_load(arguments.config.read_text())), flatten(cfg)
    values = {key: value for key, value in run.items() if key in known and key.startswith(SHARED)}
    cfg.merge_from_list(
        [word for pair in (values | STOCK).items() for word in pair] + arguments.options
    )
    with tempfile.TemporaryDirectory() as cfg.OUTPUT_DIR:
        trainer = DefaultTrainer(cfg)
        resnet: ResNet = trainer.model.backbone.bottom_up
        resnet.load_state_dict({name: weights.tensors[name] for name in resnet.state_dict()})
        began = time.monotonic()
        trainer.train()
        seconds = time.monotonic() - began
        print(f"Trained for {seconds:.0f} s.")
        stretching = DatasetMapper(
            False, augmentations=[Resize(cfg.INPUT.MIN_SIZE_TEST)], image_format=cfg.INPUT.FORMAT
        )
        for title, mapper in (
            ("As detectron2 resizes", None),
            ("Stretched to squares", stretching),
        ):
            loader = build_detection_test_loader(cfg, "val", mapper=mapper)
            scores = inference_on_dataset(
                trainer.model, loader, COCOEvaluator("val", output_dir=cfg.OUTPUT_DIR)
            )
            print(f"{title}: box AP {scores['bbox']['AP']:.1f}, mask AP {scores['segm']['AP']:.1f}")


if __name__ == "__main__":
    main()
