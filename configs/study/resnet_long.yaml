# For the studies norms and groups. They have no small batches, so the same time buys more examples.
_BASE_: resnet.yaml
SOLVER:
  STEPS: [850, 960]
  MAX_ITER: 1000
