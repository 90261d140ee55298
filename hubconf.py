"""What torch.hub.load finds in this repository."""

from gn_plugins import i3d_resnet  # noqa: F401

dependencies = ["torch", "pytorchvideo"]
