"""Gives the tensors of files and of models one set of names.

The canonical names are those of detectron2's bare ResNet (``stem.conv1``, ``res2.0.conv1.norm``,
``linear``) wherever the ResNet sits in a model, 2D or 3D. Every other part keeps detectron2's name.
"""

import re
from collections.abc import Iterable, Mapping

from detectron2.checkpoint.c2_model_loading import convert_c2_detectron_names
from torch import Tensor

Rules = tuple[tuple[str, str], ...]

_WRAPPERS = r"^(module\.|_orig_mod\.|model\.)+"
_NESTING: Rules = (
    (_WRAPPERS, ""),
    (r"^backbone\.(bottom_up\.)?(?=stem\.|res\d\.|blocks\.|layer\d\.|(conv|bn|gn)1\.)", ""),
    (r"^roi_heads\.res5\.", "res5."),
    (r"^(fc|stem\.fc|head\.fc|fc1000)\.", "linear."),
)
_TORCHVISION: Rules = (
    (r"^(?=(conv|bn|gn)1\.)", "stem."),
    *((rf"^layer{stage - 1}\.", f"res{stage}.") for stage in range(2, 6)),
    (r"^(stem|res\d\.\d+)\.[bg]n(\d)\.", r"\1.conv\2.norm."),
    (r"\.downsample\.0\.", ".shortcut."),
    (r"\.downsample\.1\.", ".shortcut.norm."),
)
# Block 2 of an I3D is its pool over time.
_PYTORCHVIDEO: Rules = (
    (r"^blocks\.0\.conv\.", "stem.conv1."),
    (r"^blocks\.0\.norm\.", "stem.conv1.norm."),
    (r"^blocks\.1\.res_blocks\.", "res2."),
    (r"^blocks\.([345])\.res_blocks\.", r"res\1."),
    (r"^blocks\.6\.proj\.", "linear."),
    (r"\.branch1_conv\.", ".shortcut."),
    (r"\.branch1_norm\.", ".shortcut.norm."),
    *((rf"\.branch2\.conv_{letter}\.", f".conv{n}.") for n, letter in enumerate("abc", 1)),
    *((rf"\.branch2\.norm_{letter}\.", f".conv{n}.norm.") for n, letter in enumerate("abc", 1)),
)
# detectron2's converter leaves these prefixes to its matching by suffix.
_CAFFE2_PARENTS: Rules = (
    (r"^(?=fpn_)", "backbone."),
    (r"^(?=box_head\.|mask_head\.)", "roi_heads."),
    (r"^(?=cls_score\.|bbox_pred\.)", "roi_heads.box_predictor."),
)
_BOOKKEEPING = r"num_batches_tracked$|^pixel_(mean|std)$|\.cell_anchors\."


def canonical_name(name: str) -> str:
    return _apply(_NESTING + _TORCHVISION + _PYTORCHVIDEO, name)


def canonical_layer(module_name: str) -> str:
    return canonical_name(f"{module_name}.").removesuffix(".")


def canonical_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that a model's results depend on, by canonical name."""
    renamed = {canonical_name(name): tensor for name, tensor in tensors.items()}
    return {name: tensor for name, tensor in renamed.items() if not re.search(_BOOKKEEPING, name)}


def from_caffe2(blobs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Detectron's blobs by canonical name, with the background class where detectron2 has it."""
    # MSRA's files carry conv biases that neither Detectron nor detectron2 uses.
    unused = r".*_momentum|(conv1|res\d_\d+_branch(1|2[abc]))_b"
    converted, _ = convert_c2_detectron_names(
        {k: v for k, v in blobs.items() if not re.fullmatch(unused, k)}
    )
    return canonical_tensors(
        {_apply(_CAFFE2_PARENTS, name): tensor for name, tensor in converted.items()}
    )


def is_resnet(name: str) -> bool:
    """Whether a canonical name lies in the ResNet."""
    return re.match(r"(stem|res\d)\.", name) is not None


def any_match(pattern: str, names: Iterable[str]) -> bool:
    return any(re.search(pattern, name) for name in names)


def _apply(rules: Rules, name: str) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name
