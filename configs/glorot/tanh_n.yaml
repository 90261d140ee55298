# Glorot & Bengio, Table 1: tanh with normalized initialisation. Published error on Shapeset: 15.60%.
_BASE_: base_mlp.yaml
MODEL:
  MLP:
    ACTIVATION: tanh
  CLASSIFIER:
    INIT: normalized
