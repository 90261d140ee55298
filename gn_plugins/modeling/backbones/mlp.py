"""The multilayer perceptrons of Glorot & Bengio (2010)."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from torch import Tensor, nn

from ...layers.init import initialize
from .traits import register_backbone

ACTIVATIONS = {"sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "softsign": nn.Softsign}
MLP_DEFAULTS = {
    "DEPTH": 5,
    "WIDTH": 1000,
    "ACTIVATION": "tanh",
    "INPUT_SIZE": 1024,
    "INPUT_NAMES": [],
}


class MLP(Backbone):
    """Maps vectors (N, input_size) to ``{"hidden": (N, width)}``, the top hidden layer."""

    def __init__(self, *, input_size: int, width: int, depth: int, activation: str) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(fan_in, width), ACTIVATIONS[activation]())
            for fan_in in [input_size] + [width] * (depth - 1)
        )
        initialize(self, "normalized")
        self._out_features = ["hidden"]
        self._out_feature_channels = {"hidden": width}
        self._out_feature_strides = {"hidden": 1}

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        for layer in self.layers:
            x = layer(x)
        return {"hidden": x}


@register_backbone(
    input="vector",
    norm_key=None,
    gives_maps=False,
    standardizes=False,
    shape_keys=(
        "MODEL.MLP.DEPTH",
        "MODEL.MLP.WIDTH",
        "MODEL.MLP.ACTIVATION",
        "MODEL.MLP.INPUT_SIZE",
    ),
)
def build_mlp_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> MLP:
    """Builds the perceptron of ``MODEL.MLP``."""
    mlp = cfg.MODEL.MLP
    return MLP(
        input_size=mlp.INPUT_SIZE, width=mlp.WIDTH, depth=mlp.DEPTH, activation=mlp.ACTIVATION
    )
