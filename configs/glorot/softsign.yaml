# Glorot & Bengio, Table 1: softsign with standard initialisation. Published error on Shapeset: 16.27%.
_BASE_: base_mlp.yaml
MODEL:
  MLP:
    ACTIVATION: softsign
  CLASSIFIER:
    INIT: standard
