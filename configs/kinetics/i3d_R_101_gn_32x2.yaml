# The R101 I3D with GN. The paper has no figure for it.
_BASE_: i3d_R_50_gn_32x2.yaml
MODEL:
  WEIGHTS: catalog://ImageNetPretrained/FAIR/R-101-GN
  RESNETS:
    DEPTH: 101
