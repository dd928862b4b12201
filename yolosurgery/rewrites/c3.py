"""Which layers the two C3 rewrites apply to."""

from collections.abc import Callable

from yolosurgery.graph.edit import LeftAlone, Outcome, Refusal, Site
from yolosurgery.nn.bottlenecks import C3, CrossStage
from yolosurgery.options import RewriteOptions


def for_chosen_c3(site: Site, options: RewriteOptions, plan: Callable[[Site], Outcome]) -> Outcome:
    if options.layers and site.original_index not in options.layers:
        return None
    if refusal := site.unreachable(C3):
        return refusal
    if site.kind is C3 and C3(site.layer).in_yolov5() is C3:
        return plan(site)
    if options.layers and not options.act:
        return Refusal("it is not a C3. `yolosurgery inspect` lists the layers that are")
    return LeftAlone("it is not a C3 of plain bottlenecks") if site.kind and issubclass(site.kind, CrossStage) else None
