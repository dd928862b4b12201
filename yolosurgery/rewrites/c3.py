"""Which layers the two C3 rewrites apply to."""

from collections.abc import Callable

from yolosurgery.graph.edit import LeftAlone, Outcome, Refusal, Site
from yolosurgery.nn.stock import class_name
from yolosurgery.options import Request

_RELATIVES = ("C3x", "C3TR", "C3Ghost", "C3SPP", "BottleneckCSP", "CrossCSP")


def for_chosen_c3(site: Site, request: Request, plan: Callable[[Site], Outcome]) -> Outcome:
    if request.layers and site.original_index not in request.layers:
        return None
    if refusal := site.unreachable("C3"):
        return refusal
    if site.kind == "C3" and class_name(site.layer.m) == "Sequential":
        return plan(site)
    if request.layers:
        return Refusal("it is not a C3. `yolosurgery inspect` lists the layers that are")
    return LeftAlone("it is not a C3 of plain bottlenecks") if site.kind in ("C3", *_RELATIVES) else None
