"""The command line: options in, reports out, and no logic."""

from yolosurgery.cli.commands import main
from yolosurgery.cli.runtime import exit_without_teardown

__all__ = ["main", "run"]


def run() -> None:
    """Run `main` as the whole process."""
    with exit_without_teardown():
        main(prog_name="yolosurgery")
