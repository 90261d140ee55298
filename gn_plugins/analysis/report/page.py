"""Puts the parts of a report into its template."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from ... import __version__
from ...data.media import head_of
from ...errors import InputError, capped
from ...files import replacing, require_folder
from .charts import colours_for
from .comparison import class_tables, curve_charts, differing_settings, score_tables
from .monitors import read_monitors
from .predictions import FindErrors, prediction_section
from .runs import Run

_MARK = '<meta name="generator" content="gn-plugins report'


def require_report_path(out: Path) -> None:
    """Makes the folder of ``out``, or raises ``InputError``. Only a report is ever replaced."""
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"--out must name an .html file, and {out} does not.")
    if out.exists() and out.stat().st_size and _MARK not in head_of(out, 500):
        raise InputError(f"{out} exists and is not a report. Choose another --out.")
    require_folder(out.parent)


def write_page(runs: Sequence[Run], out: Path, find_errors: FindErrors) -> None:
    """Writes a report as one HTML file.

    Args:
        runs: As ``read_runs`` returns them.
        out: The file.
        find_errors: Analyses a detector's predictions, or raises ``InputError`` to say why not.
    """
    colour_of = colours_for([run.name for run in runs])
    validations = []
    predictions = []
    for run in runs:
        validations += run.validations
        for validation in run.validations:
            predictions.append((validation.title, prediction_section(run, validation, find_errors)))

    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html.j2").render(
        version=__version__,
        capped=capped,
        runs=runs,
        colour_of=colour_of,
        scores=score_tables(validations),
        class_scores=class_tables(validations),
        curves=curve_charts(runs, colour_of),
        predictions=predictions,
        monitors={run.name: found for run in runs if (found := read_monitors(run.folder))},
        settings=differing_settings(runs),
    )
    with replacing(out) as file:
        # A file's name need not be valid Unicode.
        file.write(page.encode(errors="backslashreplace"))
