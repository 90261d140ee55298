#!/usr/bin/env python
"""Trains or evaluates with detectron2's usual flags. Copy it as the start of your own script."""

import argparse
import sys

from detectron2.config import get_cfg
from detectron2.engine import default_argument_parser, default_setup, launch

import gn_plugins
from gn_plugins.cli import main as command


def train(args: argparse.Namespace) -> None:
    cfg = get_cfg()
    gn_plugins.add_gn_config(cfg)
    cfg.merge_from_file(args.config_file)
    cfg.merge_from_list(args.opts)
    cfg.freeze()
    default_setup(cfg, args)
    trainer = gn_plugins.Trainer(cfg)
    trainer.resume_or_load(resume=args.resume)
    trainer.train()


if __name__ == "__main__":
    args = default_argument_parser().parse_args()
    launch(train, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, (args,))
