"""Tools that trace a model with torch.fx, on our GroupNorm and on torch's."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx
from torchvision.models import resnet18
from torchvision.models.feature_extraction import create_feature_extractor

from gn_plugins.layers import GroupNorm


def test_torchvisions_feature_extractor_gives_torchs_features():
    torch.manual_seed(0)
    ours, theirs = (resnet18(norm_layer=partial(kind, 8)) for kind in (GroupNorm, nn.GroupNorm))
    ours.load_state_dict(theirs.state_dict())
    images = torch.randn(2, 3, 32, 32)
    found, expected = (
        create_feature_extractor(model, ["layer1.0.bn1", "layer2"])(images)
        for model in (ours, theirs)
    )
    assert expected["layer2"].any()
    torch.testing.assert_close(found, expected)


@pytest.mark.filterwarnings("ignore")  # torch has deprecated these tools.
def test_int8_quantization_stays_near_the_float_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), GroupNorm(4, 16), nn.ReLU(), nn.Conv2d(16, 8, 3))
    images = torch.randn(4, 3, 16, 16)
    mapping = get_default_qconfig_mapping(torch.backends.quantized.engine)
    observed = quantize_fx.prepare_fx(deepcopy(model).eval(), mapping, (images,))
    observed(images)
    quantized = quantize_fx.convert_fx(observed)
    assert quantized.get_submodule("0").weight().dtype == torch.qint8
    expected = model.double()(images.double())
    assert 0 < (quantized(images) - expected).norm() < 0.1 * expected.norm()
