"""The self-contained HTML page. The templates escape every value, so a file's words stay words."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from yolosurgery.backends.open_model import module_runner
from yolosurgery.data.probes import sample_photos
from yolosurgery.errors import InputError, ranges
from yolosurgery.model.network import Network
from yolosurgery.parity.fed import fed
from yolosurgery.parity.metrics.detections import Samples
from yolosurgery.parity.verification import VerificationRun
from yolosurgery.pipeline.convert import Converted
from yolosurgery.report import drawings, wording
from yolosurgery.results import Verification
from yolosurgery.safety import files
from yolosurgery.version import __version__


def _shown(value: object) -> object:
    if isinstance(value, Markup):
        return value
    return round(value, 1) if isinstance(value, float) else wording.printable(value)


def _write(path: files.PathLike, force: bool, template: str, values: Mapping[str, object]) -> None:
    loader = PackageLoader("yolosurgery.report")
    templates = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, finalize=_shown, trim_blocks=True
    )
    templates.globals.update(wording=wording, drawings=drawings, ranges=ranges, Path=Path, version=__version__)
    with files.staged(path, force) as temporary:
        temporary.write_text(templates.get_template(template).render(values), encoding="utf-8")


def write_conversion_page(path: files.PathLike, converted: Converted, command: str, force: bool) -> None:
    report, old, new = converted.report, converted.job.original.predicting, converted.written.predicting
    samples = converted.samples
    interface = converted.job.draft.interface
    if samples is None and not report.unknown_blocks and interface.kept[0] != []:
        runners = fed(module_runner(old, "old", None), interface), module_runner(new, "new", None)
        run = VerificationRun(*runners, kept=interface.kept)
        with suppress(InputError):  # a model that failed parity may not run at all
            run.gather(sample_photos())
        samples = run.samples
    word, sentences = report.verdict, wording.conversion_sentences(report)
    values = {"report": report, "samples": samples, "networks": (old, new), "word": word, "sentences": sentences}
    _write(path, force, "conversion.html", {**values, "command": command})


def write_verification_page(
    path: files.PathLike,
    report: Verification,
    samples: Samples | None,
    networks: tuple[Network | None, Network | None],
    command: str,
    force: bool,
) -> None:
    word, sentences = report.verdict, wording.verification_sentences(report)
    values = {"report": report, "samples": samples, "networks": networks, "word": word, "sentences": sentences}
    _write(path, force, "verification.html", {**values, "command": command})
