"""The self-contained HTML page. The templates escape every value, so a file's words stay words."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from yolosurgery.errors import format_ranges
from yolosurgery.model.network import Network
from yolosurgery.parity.metrics.detections import DetectionSummary
from yolosurgery.report import drawings, formatting, optimization, summaries, tables
from yolosurgery.results import Conversion, Optimization, Verification
from yolosurgery.safety import files
from yolosurgery.version import __version__


def _finalise(value: object) -> object:
    """Prepare each value that a template prints. A bare float is an SVG coordinate."""
    if isinstance(value, Markup):
        return value
    return round(value, 1) if isinstance(value, float) else formatting.printable(value)


def write_page(
    path: files.PathLike,
    report: Conversion | Verification | Optimization,
    detections: DetectionSummary | None,
    networks: tuple[Network | None, Network | None],
    command: str,
    force: bool,
) -> None:
    """Write a report's page. `networks` are the two models, for drawing their stems, or None for a graph."""
    environment = Environment(
        loader=PackageLoader("yolosurgery.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_finalise,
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
    if isinstance(report, Conversion):
        sentences = summaries.conversion_summary(report)
    elif isinstance(report, Optimization):
        sentences = optimization.optimization_summary(report)
    else:
        sentences = summaries.verification_summary(report)
    page = environment.get_template(f"{report.kind}.html").render(
        report=report, word=report.verdict, sentences=sentences, samples=detections, networks=networks, command=command
    )
    with files.atomic_write(path, force) as temporary:
        temporary.write_text(page, encoding="utf-8")
