"""The self-contained HTML page. The templates escape every value, so a file's words stay words."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from yolosurgery.errors import format_ranges
from yolosurgery.model.network import Network
from yolosurgery.options import ConvertOptions, ExportOptions, VerifyOptions
from yolosurgery.parity.metrics.detections import DetectionSummary
from yolosurgery.report import drawings, formatting, optimization, summaries, tables
from yolosurgery.report.command_line import command_line
from yolosurgery.report.private_paths import make_path_filter
from yolosurgery.results import Conversion, Export, Optimization, Verification
from yolosurgery.safety import files
from yolosurgery.version import __version__

_COMMANDS = {"conversion": "convert", "verification": "verify", "export": "export", "optimization": "optimize"}


def write_page(
    report: Conversion | Verification | Export | Optimization,
    arguments: Sequence[object],
    options: ConvertOptions | VerifyOptions | ExportOptions,
    detections: DetectionSummary | None = None,
    networks: tuple[Network | None, Network | None] = (None, None),
) -> None:
    """Write the page of --report.

    `arguments` are the command's positional ones. `networks` are the two models, for drawing their stems.
    """
    assert options.report
    hide_folders = make_path_filter(report.to_json(), [*arguments, *options.given.values()])

    def finalise(value: Any) -> object:
        """Prepare each value that a template prints. A bare float is an SVG coordinate."""
        if isinstance(value, Markup):
            return value
        return round(value, 1) if isinstance(value, float) else formatting.printable(hide_folders(str(value)))

    environment = Environment(
        loader=PackageLoader("yolosurgery.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=finalise,
        trim_blocks=True,
    )
    environment.globals.update(
        drawings=drawings,
        formatting=formatting,
        optimization=optimization,
        summaries=summaries,
        tables=tables,
        format_ranges=format_ranges,
        Path=Path,
        version=__version__,
    )
    command = command_line(_COMMANDS[report.kind], arguments, options, hide_folders)
    template = environment.get_template(f"{report.kind}.html")
    page = template.render(report=report, samples=detections, networks=networks, command=command)
    with files.atomic_write(options.report, options.force) as temporary:
        temporary.write_text(page, encoding="utf-8")
