"""detectron2's checkpoints, which record no settings but often lie beside their run's config."""

from pathlib import Path

from ..contents import IMAGENET_MEAN, IMAGENET_STD, Weights, input_settings, is_resnext, norm_kind
from ..provenance import RECORDED_KEYS, STANDARDIZATION
from ..rename import Tensors, resnet_norms


def read(source: str, tensors: Tensors, folder: Path, zoo: bool) -> Weights:
    """Interprets a checkpoint with detectron2's names.

    Args:
        source: The name that the user gave.
        tensors: By canonical name.
        folder: The file's folder, which may hold its run's config.yaml.
        zoo: Whether the file is from detectron2's model zoo, and no BN in it was trained.
    """
    from ...config.load import literal
    from ...config.yaml_file import read_settings

    weights = Weights(source, tensors, norm_kind(tensors), standardized=None)
    if zoo and weights.norm == "BN":
        # With frozen BN, the zoo's configs differ in these only by their backbone.
        resnext = is_resnext(tensors)
        resnext_101 = resnext and "res4.23.conv1.weight" not in tensors
        std = IMAGENET_STD[::-1] if resnext_101 else (1, 1, 1)
        mean = IMAGENET_MEAN[::-1]
        weights.settings = input_settings("BGR", mean, std, stride_in_1x1=not resnext)

    path = folder / "config.yaml"
    config = path.is_file() and read_settings(path)
    if not config:
        return weights
    # detectron2's YAML may hold a tuple as text.
    weights.settings |= {key: literal(config[key]) for key in RECORDED_KEYS if key in config}
    # Our builders may have made it in a user's own trainer, and then the config has our keys.
    weights.standardized = bool(config.get(STANDARDIZATION))
    if weights.norm == "GN" and config.get("MODEL.RESNETS.NORM") == "WN":
        weights.norm = "WN"
        weights.weight_norms = resnet_norms(tensors)
    return weights
