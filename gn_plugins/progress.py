"""Progress bars that stay quiet in a log file."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
    """A bar that appears only when the work takes a while."""
    interval = 0.2 if sys.stderr.isatty() else 30
    defaults = {"delay": 2, "leave": False, "dynamic_ncols": True, "maxinterval": 60}
    return tqdm(items, description, mininterval=interval, **defaults | options)
