"""The command line: options in, reports out, and no logic."""

from yolosurgery.cli.commands import main

__all__ = ["main"]
