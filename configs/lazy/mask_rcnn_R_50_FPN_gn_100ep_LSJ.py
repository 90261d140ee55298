"""detectron2's new baseline, from scratch with large-scale jitter, with GN in place of SyncBN."""

from importlib.resources import files

from detectron2.config import LazyCall as L
from detectron2.config import LazyConfig

from gn_plugins import modeling as gn

# Importing detectron2.model_zoo needs pkg_resources, which setuptools no longer has.
_zoo = files("detectron2") / "model_zoo/configs"
_baseline = LazyConfig.load(str(_zoo / "new_baselines/mask_rcnn_R_50_FPN_100ep_LSJ.py"))
model, dataloader, train = _baseline.model, _baseline.dataloader, _baseline.train
optimizer, lr_multiplier = _baseline.optimizer, _baseline.lr_multiplier

_norm = L(gn.group_norm)(num_groups=32)
model._target_ = gn.GNGeneralizedRCNN
model.backbone.update(_target_=gn.GNFPN, norm=_norm)
model.backbone.bottom_up._target_ = gn.GNResNet
model.backbone.bottom_up.stem.update(_target_=gn.GNStem, norm=_norm)
model.backbone.bottom_up.stages.update(block_class=gn.GNBottleneckBlock, norm=_norm)
model.proposal_generator._target_ = gn.GNRPN
model.roi_heads._target_ = gn.GNStandardROIHeads
model.roi_heads.box_head.update(_target_=gn.GNConvFCHead, conv_norm=_norm)
model.roi_heads.mask_head.update(_target_=gn.GNMaskHead, conv_norm=_norm)
