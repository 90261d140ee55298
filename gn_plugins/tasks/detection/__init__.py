"""Finding objects: boxes, masks and keypoints."""
