"""The options of `inspect`."""

from dataclasses import dataclass

from yolosurgery.options.shared import RepoOptions


@dataclass
class InspectOptions(RepoOptions):
    """The arguments of `inspect`."""

    path: object  # or a live model
