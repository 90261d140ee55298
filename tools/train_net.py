#!/usr/bin/env python
"""Trains or evaluates with detectron2's usual flags.

The config may be YAML or Python. --import loads a file that registers your own datasets and parts.
"""

import argparse
import sys
from dataclasses import replace
from functools import partial

from gn_plugins.cli.arguments import add_imports
from gn_plugins.cli.main import run_guarded


def run(arguments: argparse.Namespace) -> int:
    from gn_plugins.engine.distributed import Cluster, launch
    from gn_plugins.engine.run_folder import RunFolder
    from gn_plugins.workflows.evaluate import evaluate
    from gn_plugins.workflows.request import Request
    from gn_plugins.workflows.resolve import resolve
    from gn_plugins.workflows.show import show_evaluations
    from gn_plugins.workflows.train import train

    request = Request(
        arguments.config_file, arguments.opts, resume=arguments.resume, imports=arguments.imports
    )
    if arguments.eval_only and arguments.resume:
        checkpoints = RunFolder(resolve(request.sources())["OUTPUT_DIR"]).checkpoints()
        request = replace(request, weights=str(checkpoints[0]) if checkpoints else None)
    cluster = Cluster(
        arguments.num_gpus, arguments.num_machines, arguments.machine_rank, arguments.dist_url
    )
    show_evaluations(
        launch(partial(evaluate if arguments.eval_only else train, request), cluster) or []
    )
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config-file", required=True, metavar="FILE")
    parser.add_argument(
        "--resume", action="store_true", help="use the newest checkpoint in OUTPUT_DIR"
    )
    parser.add_argument("--eval-only", action="store_true")
    parser.add_argument("--num-gpus", type=int, default=1, help="processes on each machine")
    parser.add_argument("--num-machines", type=int, default=1)
    parser.add_argument("--machine-rank", type=int, default=0)
    parser.add_argument("--dist-url", default="auto", help="tcp://HOST:PORT of the first machine")
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE")
    add_imports(parser)
    arguments = parser.parse_intermixed_args()
    sys.exit(run_guarded(partial(run, arguments), arguments.imports))
