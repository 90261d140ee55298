#!/usr/bin/env python
"""Trains or evaluates with detectron2's usual flags. Copy it as the start of your own script."""

import argparse
import sys

from detectron2.config import get_cfg
from detectron2.engine import default_argument_parser, default_setup, launch

import gn_plugins
from gn_plugins.cli import main as command
from gn_plugins.engine.run_folder import RunFolder
from gn_plugins.extensions import CONFIG_KEYS, import_parts
from gn_plugins.workflows.request import Request
from gn_plugins.workflows.resolve import resolve


def train(args: argparse.Namespace) -> None:
    import_parts(args.imports)
    cfg = get_cfg()
    for add_keys in (gn_plugins.add_gn_config, *CONFIG_KEYS):
        add_keys(cfg)
    cfg.merge_from_file(args.config_file)
    cfg.merge_from_list(args.opts)
    cfg.freeze()
    args.config_file = ""  # default_setup would open it, but it may name a shipped config.
    default_setup(cfg, args)
    trainer = gn_plugins.Trainer(cfg)
    trainer.resume_or_load(resume=args.resume)
    trainer.train()


def run_command(args: argparse.Namespace) -> int:
    """The gn-plugins command evaluates, and runs Python configs."""
    words = [args.config_file, *args.opts, *(f"--import={name}" for name in args.imports)]
    words += ["--num-gpus", str(args.num_gpus)]
    if not args.eval_only:
        return command(["train", *words, *["--resume"] * args.resume])
    if args.resume:
        folder = resolve(Request(args.config_file, args.opts).sources())["OUTPUT_DIR"]
        words += [f"--weights={path}" for path in RunFolder(folder).checkpoints()[:1]]
    return command(["eval", *words])


if __name__ == "__main__":
    parser = default_argument_parser()
    parser.add_argument("--import", dest="imports", action="append", default=[], metavar="FILE")
    args = parser.parse_args()
    if args.eval_only or args.config_file.endswith(".py"):
        import_parts(args.imports)
        sys.exit(run_command(args))
    launch(train, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, (args,))
