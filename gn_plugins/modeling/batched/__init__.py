"""detectron2's RPN and RoI heads, run once for a batch in which every image keeps its own result.

The modules and their weights are detectron2's. Only the work between them is done here: matching,
sampling, pooling and the losses. Given the same generator, the samples are those that detectron2 draws.
"""

from .feature_maps import FeatureMaps
from .rcnn import detections, has_known_heads, losses

__all__ = ["FeatureMaps", "detections", "has_known_heads", "losses"]
