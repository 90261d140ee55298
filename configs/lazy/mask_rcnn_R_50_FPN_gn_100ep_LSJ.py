"""detectron2's new baseline, from scratch with large-scale jitter, with GN in place of SyncBN."""

from detectron2 import model_zoo
from detectron2.config import LazyCall as L

from gn_plugins import modeling as gn

_baseline = model_zoo.get_config("new_baselines/mask_rcnn_R_50_FPN_100ep_LSJ.py")
model, dataloader, train = _baseline.model, _baseline.dataloader, _baseline.train
optimizer, lr_multiplier = _baseline.optimizer, _baseline.lr_multiplier

_norm = L(gn.group_norm)(num_groups=32)
model._target_ = gn.GNGeneralizedRCNN
model.backbone.update(_target_=gn.GNFPN, norm=_norm)
model.backbone.bottom_up._target_ = gn.GNResNet
model.backbone.bottom_up.stem.update(_target_=gn.GNStem, norm=_norm)
model.backbone.bottom_up.stages.update(block_class=gn.GNBottleneckBlock, norm=_norm)
model.roi_heads.box_head.update(_target_=gn.GNConvFCHead, conv_norm=_norm)
model.roi_heads.mask_head.update(_target_=gn.GNMaskHead, conv_norm=_norm)
