# Glorot & Bengio, Table 1: softsign with normalized initialisation. Published error on Shapeset: 16.06%.
_BASE_: base_mlp.yaml
MODEL:
  MLP:
    ACTIVATION: softsign
  CLASSIFIER:
    INIT: normalized
