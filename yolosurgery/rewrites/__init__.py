"""One file for each rewrite. Each has a `plan(site, request)` that returns an Edit or a reason."""

from functools import partial
from importlib import import_module

from yolosurgery.graph.engine import Plan
from yolosurgery.options import Request, Rewrite


def planner(rewrite: Rewrite, request: Request) -> Plan:
    return partial(import_module(f"{__name__}.{rewrite.module}").plan, request=request)
