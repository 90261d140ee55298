# Table 8: GN, 64 frames, 4 clips a device.
_BASE_: i3d_R_50_gn_32x2_4clips.yaml
INPUT:
  VIDEO:
    NUM_FRAMES: 64
    STRIDE: 1
