"""Progress bars that stay quiet in a log file."""

import sys
from collections.abc import Iterable

from tqdm import tqdm


def progress(items: Iterable | None, description: str, **options: object) -> tqdm:
    """Returns a progress bar that appears only when the work takes a while.

    Args:
        items: what to iterate over, or None for a bar that the caller updates.
        description: the text in front of the bar.
        options: further arguments for tqdm.
    """
    interval = 0.2 if sys.stderr.isatty() else 30
    defaults = {"delay": 2, "leave": False, "dynamic_ncols": True, "maxinterval": 60}
    return tqdm(items, description, mininterval=interval, **defaults | options)
