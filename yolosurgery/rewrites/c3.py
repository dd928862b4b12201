"""Which layers the two forms of --c3 apply to."""

from yolosurgery.graph.edit import LeftAlone, Outcome, Plan, Refusal, Site, refuse_lookalike
from yolosurgery.nn.bottlenecks import C3, CrossStage
from yolosurgery.options import RewriteOptions


def plan_if_selected_c3(site: Site, options: RewriteOptions, plan: Plan) -> Outcome:
    """Return `plan(site)` if the layer is a plain C3 that --layers allows, and otherwise why it is passed over."""
    if options.layers and site.original_index not in options.layers:
        return None
    if refusal := refuse_lookalike(site, C3):
        return refusal
    if site.kind is C3 and C3(site.layer).in_yolov5() is C3:
        return plan(site)
    if options.layers and not options.act:  # with --act, --layers may have named it for that
        return Refusal("it is not a C3", "`yolosurgery inspect` lists the layers that are")
    if site.kind and issubclass(site.kind, CrossStage):
        return LeftAlone("it is not a C3 of plain bottlenecks")
    return None
