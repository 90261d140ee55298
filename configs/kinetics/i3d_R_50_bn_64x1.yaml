# Table 8: BN, 64 frames, 4 clips a device.
_BASE_: i3d_R_50_gn_64x1.yaml
MODEL:
  WEIGHTS: hf://timm/resnet50.tv_in1k
  RESNETS:
    NORM: BN
