# Table 8: BN, 32 frames, 8 clips a device.
_BASE_: i3d_R_50_gn_32x2.yaml
MODEL:
  WEIGHTS: hf://timm/resnet50.tv_in1k
  RESNETS:
    NORM: BN
