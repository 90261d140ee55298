"""Puts the parts of a report into its template."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ... import __version__
from ...errors import InputError, capped
from ...files import replacing, require_folder
from .charts import colours
from .comparison import class_tables, curve_charts, differing_settings, score_tables
from .confusion import read_confusion
from .detections import DetectorErrors, page_parts
from .monitors import read_monitors
from .runs import Run, Validation

# Raises InputError to say why it cannot.
FindErrors = Callable[[Run, Validation], DetectorErrors]

_MARK = b'<meta name="generator" content="gn-plugins report'


def require_report_path(out: Path) -> None:
    """Only an earlier report is ever replaced."""
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"--out must name an .html file, and {out} does not.")
    if out.exists():
        with out.open("rb") as file:
            head = file.read(500)
        if head and _MARK not in head:
            raise InputError(f"{out} exists and is not a report. Choose another --out.")
    require_folder(out.parent)


def write_page(runs: Sequence[Run], out: Path, find_errors: FindErrors) -> None:
    colour_of = dict(zip([run.name for run in runs], colours(len(runs)), strict=True))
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
        scores=score_tables(runs),
        class_scores=class_tables(runs),
        curves=curve_charts(runs, colour_of),
        predictions=[_predictions(run, v, find_errors) for run in runs for v in run.validations],
        monitors={run.name: found for run in runs if (found := read_monitors(run.folder))},
        settings=differing_settings(runs),
    )
    with replacing(out) as file:
        file.write(
            page.encode(errors="backslashreplace")
        )  # A file's name need not be valid Unicode.


def _predictions(run: Run, validation: Validation, find_errors: FindErrors) -> dict[str, Any]:
    part: dict[str, Any] = {
        "title": validation.title,
        "confusion": None,
        "examples": [],
        "absent": "",
        "errors": None,
    }
    if not validation.predictions.exists():
        return part | {"absent": f"The folder has no {validation.predictions.name}."}
    if "classification" in validation.scores:
        confusion = read_confusion(validation.predictions)
        return part | ({"confusion": confusion} if confusion else {"absent": "No file was scored."})
    if "bbox" not in validation.scores:
        return part | {"absent": "gn-plugins predict draws this model's segments."}
    try:
        return part | page_parts(find_errors(run, validation))
    except InputError as error:
        return part | {"absent": f"No pictures. {error}"}
