"""detectron2's RPN and RoI heads, run once for a batch in which every image keeps its own result.

The modules and their weights are detectron2's. Only the work between them is done here: matching,
sampling, pooling and the losses. Given the same generator, the samples are those that detectron2
draws.

In shapes, N counts images, A anchors or candidate boxes, G ground-truth objects and R RoIs.
"""
