# The architecture of pytorchvideo's slow_r50.
_BASE_: i3d_8x8_R_50.yaml
MODEL:
  I3D:
    SLOW: True
