# For the studies norms and groups. They have no small batches, so the same time buys more examples.
_BASE_: resnet.yaml
SOLVER:
  STEPS: [2550, 2880]
  MAX_ITER: 3000
