"""After a run has diverged, sets aside the checkpoints from which it would diverge again."""

import math
from contextlib import suppress

from ..analysis.json_lines import read_steps
from ..errors import Diverged
from .run_folder import RunFolder

# Weights count as diverged if their loss is this many times the first step's, which is taken as at least 1.
_GROWTH = 10


def with_remedy(error: Diverged, folder: RunFolder) -> Diverged:
    lines = read_steps(folder.metrics)
    losses = {line["iteration"]: line["total_loss"] for line in lines if "total_loss" in line}
    limit = _GROWTH * max(next(iter(losses.values()), 0), 1)
    start, spoilt = "start over", 0
    for path in folder.checkpoints():
        done = folder.steps_in(path)
        if losses.get(done, math.inf) <= limit:  # The first loss that its weights gave.
            start = f"continue from {path.name}"
            break
        with suppress(FileNotFoundError):  # Another process of the run may be here too.
            path.replace(path.with_suffix(".diverged"))
        spoilt += 1
    renamed = (
        f" {spoilt} checkpoints had already diverged, and now end in .diverged." if spoilt else ""
    )
    return Diverged(
        error.finding,
        f"{error.details}{renamed} To {start}, lower SOLVER.BASE_LR and add --resume.",
    )
