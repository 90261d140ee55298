# Glorot & Bengio, Table 1: sigmoid with standard initialisation. Published error on Shapeset: 82.61%.
_BASE_: base_mlp.yaml
MODEL:
  MLP:
    ACTIVATION: sigmoid
  CLASSIFIER:
    INIT: standard
