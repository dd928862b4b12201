"""The table of the rewrites that options ask for, and what to report of their outcomes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from yolosurgery.errors import RequestError, format_layers
from yolosurgery.flags import Label, flag
from yolosurgery.graph.edit import Already, Edit, LeftAlone, NonStockRefusal, Outcome, Refusal, Site
from yolosurgery.graph.engine import Draft, survey
from yolosurgery.nn.block import layer_name
from yolosurgery.options import RewriteOptions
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
from yolosurgery.rewrites.pruning_space import PruningSpace

_LOSSY_DETAIL = "needs --recover, or training"


@dataclass(frozen=True)
class Rewrite:
    """One rewrite, with the option that asks for it.

    Attributes:
        option: The name of its field in `RewriteOptions`.
        forms: The values of the option that ask for this rewrite. Empty if the option takes any value.
        plan: What plans it for one layer. None if it needs more than the options, so that the pipeline plans it.
        if_absent: What to say when no layer is of its kind.
        must_match: Whether that is an error.
        lossy: Whether it changes what the model computes.
        extra_notes: What gives notes on the parts of a layer that it leaves unchanged.
        status: What gives its line in `inspect`, if it has one but has no forms to try.
        name: The name of a user's rewrite, which reports show in place of the option.
    """

    option: str
    forms: tuple[str, ...]
    plan: Callable[[Site, RewriteOptions], Outcome] | None
    if_absent: str
    must_match: bool = False
    lossy: bool = False
    extra_notes: Callable[[Draft, RewriteOptions], list[str]] | None = None
    status: Callable[["Rewrite", Draft], RewriteStatus] | None = None
    name: str | None = None

    def is_requested(self, options: RewriteOptions) -> bool:
        """Return whether the options ask for this rewrite."""
        value = getattr(options, self.option)
        return value is not None and (not self.forms or value in self.forms)

    def label(self, options: RewriteOptions) -> Label:
        """Return what asked for this rewrite: its option with any form, or the name of the user's function."""
        if self.name:
            return Label(self.name, is_option=False)
        form = getattr(options, self.option) if self.forms else None
        return Label(f"--{self.option.replace('_', '-')}", form)

    def survey(self, draft: Draft, options: RewriteOptions) -> dict[int, Outcome]:
        """Plan this rewrite for each layer, and return the outcomes by layer index."""
        plan = self.plan
        assert plan, "the pipeline plans this rewrite"
        return survey(draft, lambda site: plan(site, options))

    def remarks(self, draft: Draft, options: RewriteOptions, outcomes: dict[int, Outcome]) -> list[str]:
        """Return notes on what this rewrite does not change. Raise if it has to match a layer, and matches none."""
        label = self.label(options)
        skipped = _describe_skipped_layers(draft, outcomes)
        if self.must_match and all(isinstance(outcome, LeftAlone) for outcome in outcomes.values()):
            detail = f" to {skipped[0]}" if skipped else f": {self.if_absent}"
            raise RequestError(
                f"{label.for_error} cannot be applied{detail}. `yolosurgery inspect` shows which options apply."
            )
        notes = [f"{label} left alone {line}." for line in skipped]
        if self.extra_notes:
            notes += self.extra_notes(draft, options)
        if not _layers_with(Edit, outcomes):
            descriptions = (outcome.description for outcome in outcomes.values() if isinstance(outcome, Already))
            notes.append(f"{label} had nothing to change: {next(descriptions, self.if_absent)}.")
        return notes

    def list_statuses(self, draft: Draft) -> Iterator[RewriteStatus]:
        """Yield this rewrite's lines in `inspect`."""
        for form in self.forms:
            yield self._try_form(draft, form)
        if self.status:
            yield self.status(self, draft)

    def _try_form(self, draft: Draft, form: str) -> RewriteStatus:
        options = RewriteOptions.parse({self.option: form, "allow_lossy": True})
        label = str(self.label(options))
        outcomes = self.survey(draft, options)
        for index, outcome in outcomes.items():
            if isinstance(outcome, Refusal):
                detail = f"{draft.describe(index)}: {_describe_refusal(outcome, draft)}"
                return RewriteStatus(label, "no", _layers_with(Refusal, outcomes), detail)
        if edited := _layers_with(Edit, outcomes):
            return RewriteStatus(label, "applies", edited, _LOSSY_DETAIL if self.lossy else "exact")
        if unchanged := _layers_with(Already, outcomes):
            return RewriteStatus(label, "already", unchanged, "")
        for index, outcome in outcomes.items():
            if isinstance(outcome, LeftAlone):
                detail = f"{draft.describe(index)}: {outcome.reason}"
                return RewriteStatus(label, "no", _layers_with(LeftAlone, outcomes), detail)
        return RewriteStatus(label, "no", [], self.if_absent)


def _layers_with(outcome_class: type, outcomes: dict[int, Outcome]) -> list[int]:
    return [index for index, outcome in outcomes.items() if isinstance(outcome, outcome_class)]


def _describe_skipped_layers(draft: Draft, outcomes: dict[int, Outcome]) -> list[str]:
    """Return a phrase for each set of layers that have one class and were left alone for one reason."""
    skipped: dict[tuple[str, str], list[int]] = {}
    for index, outcome in outcomes.items():
        if isinstance(outcome, LeftAlone):
            name = layer_name(draft.weights.trained.layers[index])
            skipped.setdefault((name, outcome.reason), []).append(draft.input_numbers[index])
    return [f"{format_layers(numbers)} ({name}): {reason}" for (name, reason), numbers in skipped.items()]


def _describe_refusal(refusal: Refusal, draft: Draft) -> str:
    """Word a refusal for `inspect`, where no option was given and so none can be left out."""
    is_checkpoint = draft.has_weights and draft.weights.trained.is_from_file
    if isinstance(refusal, NonStockRefusal) and not is_checkpoint:
        return refusal.reason
    return refusal.message


def _pruning_status(rewrite: Rewrite, draft: Draft) -> RewriteStatus:
    label = str(rewrite.label(RewriteOptions()))
    network = draft.weights.trained
    if refusal := prune.refuse_model(network, draft.has_weights):
        return RewriteStatus(label, "no", [], _describe_refusal(refusal, draft))
    space = PruningSpace(network)
    limit = prune.floor_to_percent(space.max_fraction)
    if not limit:
        return RewriteStatus(label, "no", [], rewrite.if_absent)
    layers = prune.find_layers(chain(*space.width_groups, space.full.depths))
    return RewriteStatus(label, "applies", layers, f"up to {limit:g} of the MACs; {_LOSSY_DETAIL}")


REWRITES = [
    # In the order they are applied. Lossy ones come first, so that the exact ones are checked strictly against them.
    Rewrite(
        "act",
        ("relu", "relu6", "leaky", "hardswish"),
        activation.plan,
        "there is no activation to replace",
        lossy=True,
        extra_notes=activation.notes_on_kept,
    ),
    Rewrite("c3", ("full-fresh",), c3_fresh.plan, "there is no C3 block left to rewrite", lossy=True),
    Rewrite("channels", (), image_channels.plan, "there is no stem", must_match=True),
    Rewrite("stem", ("conv", "focus", "conv7", "conv2-3"), stem.plan, "there is no stock stem", must_match=True),
    Rewrite("spp", ("sppf", "spp"), spp.plan, "there is no SPP or SPPF layer", must_match=True),
    Rewrite("spp", ("pool3",), small_pools.plan, "there is no max pool above 3×3"),
    Rewrite("upsample", ("deconv",), upsample.plan, "there is no Upsample layer left to rewrite"),
    Rewrite("c3", ("full",), c3_full.plan, "there is no C3 block left to rewrite"),
    Rewrite("add_classes", (), classes.plan_addition, "there is no stock head", must_match=True),
    Rewrite("classes", (), classes.plan_selection, "there is no stock head", must_match=True),
    Rewrite("rename_class", (), class_names.plan, "there are no class names", must_match=True),
    Rewrite("strides", (), strides.plan, "there is no detection head", must_match=True),
    # The pipeline plans this one, before all the others, since its ranking of channels may need the photos.
    Rewrite("prune", (), None, "none of its widths can be narrowed", lossy=True, status=_pruning_status),
]


def _wrap_custom_rewrites(options: RewriteOptions) -> Iterator[Rewrite]:
    for is_lossy, plans in ((True, options.lossy_rewrites), (False, options.rewrites)):
        for plan in map(CustomPlan, plans):
            yield Rewrite("rewrites", (), plan, "it returned no Edit", lossy=is_lossy, name=plan.name)


def _check_lossy_options(rewrites: Sequence[Rewrite], options: RewriteOptions) -> None:
    """Raise if a lossy rewrite lacks permission, or if --recover has nothing to recover from."""
    first_lossy = next((rewrite for rewrite in rewrites if rewrite.lossy), None)
    if first_lossy and not (options.allow_lossy or options.recover):
        raise RequestError(
            f"{first_lossy.label(options).for_error} changes what the model computes. Pass {flag('--recover')} with a "
            f"folder of photos to get its accuracy back, or {flag('--allow-lossy', True)} to train it yourself."
        )
    if options.recover and not (first_lossy or options.cfg):
        raise RequestError(
            f"{flag('--recover')} gets back the accuracy after {flag('--act')}, {flag('--prune')}, {flag('--cfg')} or "
            f"{flag('--c3', 'full-fresh')}. Add one, or leave it out."
        )


def select_rewrites(options: RewriteOptions) -> list[Rewrite]:
    """Return the requested rewrites that are applied through `Rewrite.survey`, the user's first.

    Raise RequestError if the options do not allow all that they request.
    """
    built_in = [rewrite for rewrite in REWRITES if rewrite.is_requested(options)]
    given_options = {rewrite.option for rewrite in REWRITES if getattr(options, rewrite.option) is not None}
    assert given_options == {rewrite.option for rewrite in built_in}, (
        "a form in options/rewrite.py has no line in REWRITES"
    )
    planned_by_pipeline = [rewrite for rewrite in built_in if not rewrite.plan]
    surveyed = [*_wrap_custom_rewrites(options), *(rewrite for rewrite in built_in if rewrite.plan)]
    _check_lossy_options([*planned_by_pipeline, *surveyed], options)
    return surveyed


def list_all_statuses(draft: Draft) -> Iterator[RewriteStatus]:
    """Yield what each form of each option would do to a model. Exact forms come first, as do their options."""
    by_option: dict[str, list[Rewrite]] = {}
    for rewrite in sorted(REWRITES, key=lambda rewrite: rewrite.lossy):
        by_option.setdefault(rewrite.option, []).append(rewrite)
    for rewrite in chain(*by_option.values()):
        yield from rewrite.list_statuses(draft)
