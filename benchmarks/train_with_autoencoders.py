"""Trains an MLP after pre-training its layers as denoising autoencoders (Glorot & Bengio, Fig. 11).

python benchmarks/train_with_autoencoders.py glorot/sigmoid.yaml --out output/pretrained

The result is an ordinary run folder, which report draws beside those of the other networks.
"""

import argparse
from collections.abc import Iterable

import torch
from detectron2.engine import HookBase
from torch import Tensor, nn
from torch.nn import functional as F

import gn_plugins
from gn_plugins.data.sampling import Split

# The share of a layer's inputs that is set to zero (Vincent et al., 2008).
CORRUPTION = 0.25
LEARNING_RATE = 0.003


def pretrain_layer(layer: nn.Sequential, inputs: Iterable[Tensor]) -> None:
    """Trains a linear layer and its activation, so that a decoder restores corrupted inputs."""
    # With the layer's own weights, a linear decoder would saturate sigmoids to fit the mean.
    weight = layer.get_parameter("0.weight")
    decoder = nn.Linear(weight.shape[0], weight.shape[1], device=weight.device)
    autoencoder = nn.Sequential(layer, decoder)
    optimizer = torch.optim.Adam(autoencoder.parameters(), LEARNING_RATE, fused=True)
    for clean in inputs:
        corrupted = clean * (torch.rand_like(clean) > CORRUPTION)
        F.mse_loss(autoencoder(corrupted), clean).backward()
        optimizer.step()
        optimizer.zero_grad()


class Pretraining(HookBase):
    """Before the first step, pre-trains each hidden layer in turn. It uses no labels."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def before_train(self) -> None:
        if self.trainer.steps_done:
            return
        torch.manual_seed(self.trainer.cfg.SEED)
        split = Split(self.trainer.cfg.SOLVER.IMS_PER_BATCH, self.trainer.job.micro_batch)
        for depth, layer in enumerate(self.trainer.model.backbone.layers):
            batches = self.trainer.data_loader.micro_batches(split, range(self.steps))
            pretrain_layer(layer, (self._input_at(depth, batch) for batch in batches))

    @torch.no_grad()
    def _input_at(self, depth: int, batch: list[dict]) -> Tensor:
        model = self.trainer.model
        x = model.normalize(torch.stack([sample["image"] for sample in batch]))
        return nn.Sequential(*model.backbone.layers[:depth])(x)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("config", help="that of an MLP")
    parser.add_argument("options", nargs="*", help="KEY VALUE settings")
    parser.add_argument("--train", help="the training data, in place of the config's")
    parser.add_argument("--val", help="the validation data, in place of the config's")
    parser.add_argument("--out", required=True, help="the run folder")
    parser.add_argument("--steps", type=int, default=2000, help="of pre-training, for each layer")
    args = parser.parse_intermixed_args()
    hooks = [Pretraining(args.steps)]
    gn_plugins.train(
        args.config, train=args.train, val=args.val, out=args.out, opts=args.options, hooks=hooks
    )


if __name__ == "__main__":
    main()
