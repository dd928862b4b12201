"""Every rewrite that an option asks for, and what to say of its outcomes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

from yolosurgery.errors import RequestError, layer_list
from yolosurgery.flags import Label, flag
from yolosurgery.graph.edit import Already, Edit, LeftAlone, Outcome, Refusal, Site
from yolosurgery.graph.engine import Draft, survey
from yolosurgery.model.network import LEAVE_IT_OUT
from yolosurgery.nn.block import layer_name
from yolosurgery.options import RewriteOptions, forms_of
from yolosurgery.results import RewriteStatus
from yolosurgery.rewrites import (
    activation,
    c3_fresh,
    c3_full,
    class_names,
    classes,
    image_channels,
    prune,
    small_pools,
    spp,
    stem,
    strides,
    upsample,
)
from yolosurgery.rewrites.custom import CustomPlan
from yolosurgery.rewrites.narrowing import PruningPlanner

_LOSSY = "needs --recover, or training"


@dataclass(frozen=True)
class Rewrite:
    option: str
    forms: tuple[str, ...]  # empty if the option takes a value of the user's
    plan: Callable[[Site, RewriteOptions], Outcome]
    if_absent: str  # what to say when no layer is of its kind
    must_match: bool = False  # whether that is an error
    lossy: bool = False
    leaves: Callable[[Draft, RewriteOptions], list[str]] = (
        lambda draft, options: []
    )  # notes on what it leaves in the layers
    name: str | None = None  # of a user's own

    def label(self, options: RewriteOptions) -> Label:
        if self.name:
            return Label(self.name, is_option=False)
        return Label(f"--{self.option.replace('_', '-')}", getattr(options, self.option) if self.forms else None)

    def survey(self, draft: Draft, options: RewriteOptions) -> dict[int, Outcome]:
        return survey(draft, lambda site: self.plan(site, options))

    def remarks(self, draft: Draft, options: RewriteOptions, outcomes: dict[int, Outcome]) -> list[str]:
        """Notes on what it does not change. Raises if it has to match a layer, and matches none."""
        label, kinds = self.label(options), set(map(type, outcomes.values()))
        left: dict[tuple[str, str], list[int]] = {}
        for index, outcome in outcomes.items():
            if isinstance(outcome, LeftAlone):
                name = layer_name(draft.weights.trained.layers[index])
                left.setdefault((name, outcome.reason), []).append(draft.numbers[index])
        skipped = [f"{layer_list(numbers)} ({name}): {reason}" for (name, reason), numbers in left.items()]
        if self.must_match and kinds <= {LeftAlone}:
            where = f" to {skipped[0]}" if skipped else f": {self.if_absent}"
            raise RequestError(
                f"{label.for_error} cannot be applied{where}. `yolosurgery inspect` shows which options apply."
            )
        how = next((o.how for o in outcomes.values() if isinstance(o, Already)), self.if_absent)
        unchanged = [] if Edit in kinds else [f"{label} had nothing to change: {how}."]
        return [*(f"{label} left alone {line}." for line in skipped), *self.leaves(draft, options), *unchanged]


# In the order they are applied. Lossy ones come first, so that the exact ones are checked strictly against them.
REWRITES = [
    Rewrite(
        "act",
        ("relu", "relu6", "leaky", "hardswish"),
        activation.plan,
        "there is no activation to replace",
        lossy=True,
        leaves=activation.left,
    ),
    Rewrite("c3", ("full-fresh",), c3_fresh.plan, "there is no C3 block left to rewrite", lossy=True),
    Rewrite("channels", (), image_channels.plan, "there is no stem", must_match=True),
    Rewrite("stem", ("conv", "focus", "conv7", "conv2-3"), stem.plan, "there is no stock stem", must_match=True),
    Rewrite("spp", ("sppf", "spp"), spp.plan, "there is no SPP or SPPF layer", must_match=True),
    Rewrite("spp", ("pool3",), small_pools.plan, "there is no max pool above 3×3"),
    Rewrite("upsample", ("deconv",), upsample.plan, "there is no Upsample layer left to rewrite"),
    Rewrite("c3", ("full",), c3_full.plan, "there is no C3 block left to rewrite"),
    Rewrite("add_classes", (), classes.plan_added, "there is no stock head", must_match=True),
    Rewrite("classes", (), classes.plan, "there is no stock head", must_match=True),
    Rewrite("rename_class", (), class_names.plan, "there are no class names", must_match=True),
    Rewrite("strides", (), strides.plan, "there is no detection head", must_match=True),
]


def _custom(options: RewriteOptions) -> Iterator[Rewrite]:
    for is_lossy, plans in ((True, options.lossy_rewrites), (False, options.rewrites)):
        for plan in map(CustomPlan, plans):
            yield Rewrite("rewrites", (), plan, "it returned no Edit", lossy=is_lossy, name=plan.name)


def chosen(options: RewriteOptions) -> list[Rewrite]:
    values = ((rewrite, getattr(options, rewrite.option)) for rewrite in REWRITES)
    rewrites = [r for r, value in values if value is not None and (not r.forms or value in r.forms)]
    asked = {rewrite.option for rewrite in REWRITES if getattr(options, rewrite.option) is not None}
    assert asked == {rewrite.option for rewrite in rewrites}, "a form in options.py has no line in REWRITES"
    rewrites = [*_custom(options), *rewrites]
    lossy = [
        *([Label("--prune")] if options.prune else []),
        *(rewrite.label(options) for rewrite in rewrites if rewrite.lossy),
    ]
    if lossy and not (options.allow_lossy or options.recover):
        raise RequestError(
            f"{lossy[0].for_error} changes what the model computes. Pass {flag('--recover')} with a folder of photos "
            f"to get its accuracy back, or {flag('--allow-lossy', True)} to train it yourself."
        )
    if options.recover and not (lossy or options.cfg):
        raise RequestError(
            f"{flag('--recover')} mends what {flag('--act')}, {flag('--prune')}, {flag('--cfg')} or "
            f"{flag('--c3', 'full-fresh')} changes. Add one, or leave it out."
        )
    return rewrites


def _status(draft: Draft, options: RewriteOptions) -> RewriteStatus:
    (rewrite,) = chosen(options)
    label, outcomes = str(rewrite.label(options)), rewrite.survey(draft, options)

    def having(kind: type) -> list[int]:
        return [index for index, outcome in outcomes.items() if isinstance(outcome, kind)]

    if having(Edit) and not having(Refusal):
        detail = _LOSSY if rewrite.lossy else "exact"
        return RewriteStatus(label, "applies", having(Edit), detail)
    if having(Already) and not having(Refusal):
        return RewriteStatus(label, "already", having(Already), "")
    layers = having(Refusal) or having(LeftAlone)
    reasons = (f"{draft.describe(index)}: {getattr(outcomes[index], 'reason', '')}" for index in layers)
    return RewriteStatus(label, "no", layers, next(reasons, rewrite.if_absent).removesuffix(f". {LEAVE_IT_OUT}"))


def _pruning_status(draft: Draft) -> RewriteStatus:
    if reason := prune.why_not(draft.weights.trained, draft.has_weights):
        return RewriteStatus("--prune", "no", [], reason.removesuffix(f". {LEAVE_IT_OUT}"))
    narrowing = PruningPlanner(draft.weights.trained)
    layers, most = prune.layers_of(chain(*narrowing.groups)), prune.rounded_down(narrowing.most)
    if not most:
        return RewriteStatus("--prune", "no", [], "none of its widths can be narrowed")
    return RewriteStatus("--prune", "applies", layers, f"up to {most:g}; {_LOSSY}")


def statuses(draft: Draft) -> Iterator[RewriteStatus]:
    """What each form of each option would do, with the options that are only lossy last."""
    for option in dict.fromkeys(rewrite.option for rewrite in sorted(REWRITES, key=lambda rewrite: rewrite.lossy)):
        yield from (
            _status(draft, RewriteOptions.parse({option: form, "allow_lossy": True})) for form in forms_of(option)
        )
    yield _pruning_status(draft)
