#!/usr/bin/env python
"""Trains or evaluates with detectron2's usual flags.

Register datasets of your own at the top of a copy of this file, and name them in DATASETS.
"""

import argparse
import sys
from dataclasses import replace
from functools import partial

from gn_plugins.cli.console import print_evaluations, set_up_console
from gn_plugins.cli.main import run_guarded


def run(arguments: argparse.Namespace) -> int:
    from gn_plugins.config import load_config
    from gn_plugins.engine.distributed import Cluster, launch
    from gn_plugins.engine.evaluate import evaluate
    from gn_plugins.engine.request import Request
    from gn_plugins.engine.run_folder import RunFolder
    from gn_plugins.engine.train import train

    request = Request(arguments.config_file, arguments.opts, resume=arguments.resume)
    if arguments.eval_only and arguments.resume:
        checkpoints = RunFolder(load_config(request.config, request.options)[0].OUTPUT_DIR).checkpoints()
        request = replace(request, weights=str(checkpoints[0]) if checkpoints else None)
    cluster = Cluster(arguments.num_gpus, arguments.num_machines, arguments.machine_rank, arguments.dist_url)
    print_evaluations(
        launch(partial(evaluate if arguments.eval_only else train, request), cluster, set_up_console)
    )
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config-file", required=True, metavar="FILE")
    parser.add_argument("--resume", action="store_true", help="use the newest checkpoint in OUTPUT_DIR")
    parser.add_argument("--eval-only", action="store_true")
    parser.add_argument("--num-gpus", type=int, default=1, help="processes on each machine")
    parser.add_argument("--num-machines", type=int, default=1)
    parser.add_argument("--machine-rank", type=int, default=0)
    parser.add_argument("--dist-url", default="auto", help="tcp://HOST:PORT of the first machine")
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE")
    sys.exit(run_guarded(partial(run, parser.parse_intermixed_args())))
