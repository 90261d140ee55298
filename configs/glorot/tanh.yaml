# Glorot & Bengio, Table 1: tanh with standard initialisation. Published error on Shapeset: 27.15%.
_BASE_: base_mlp.yaml
MODEL:
  MLP:
    ACTIVATION: tanh
  CLASSIFIER:
    INIT: standard
