"""Planning and applying a request, the same for a file, a yaml and a live model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from yolosurgery import rewrites
from yolosurgery.errors import InputError, RequestError, UnsafeFileError
from yolosurgery.graph import cost, freezing
from yolosurgery.graph.describe import block_infos, in_a_line
from yolosurgery.graph.edit import Already, Edit, LeftAlone, Outcome
from yolosurgery.graph.engine import Engine, Plan, untouched
from yolosurgery.graph.lint import check_same_architecture
from yolosurgery.graph.optimizer import TrainingState
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.copies import clone
from yolosurgery.nn.focus_order import focus_order_doubt
from yolosurgery.nn.network import anchor_warnings, is_ultralytics_own, layer_list, layer_name, unknown_parts
from yolosurgery.options import Request, Rewrite
from yolosurgery.parity import conversion
from yolosurgery.results import BlockInfo, Change, Conversion, FileInfo
from yolosurgery.rewrites import merged_head, norm_eps, spp
from yolosurgery.targets import retarget
from yolosurgery.targets.releases import RELEASES, Release
from yolosurgery.yamls import dialects
from yolosurgery.yamls.blueprint import Blueprint, yaml_key
from yolosurgery.yamls.dialects import Dialect


def read_blueprint(network: Block, candidates: Sequence[Dialect]) -> tuple[Blueprint | None, str | None]:
    """The model's yaml, and what to tell the user if it does not describe the model."""
    key = yaml_key(network)
    if key is None:
        return None, None
    try:
        blueprint = Blueprint(network, vars(network)[key], candidates)
    except UnsafeFileError:
        raise
    except InputError as error:
        return None, f"The embedded yaml does not describe this model ({str(error).partition('. ')[0].rstrip('.')})."
    return blueprint, blueprint.describe_untrue()


def candidate_dialects(own: Dialect, trains_where_it_is: bool) -> list[Dialect]:
    """The parsers to write new rows for, best first. A finished model is most likely fine-tuned in today's code."""
    if own not in dialects.NEWEST_FIRST:
        return [own]
    return list(dict.fromkeys([*([own] if trains_where_it_is else []), *dialects.NEWEST_FIRST]))


def eps_warnings(network: Block, own: Dialect) -> list[str]:
    """v1.0 rebuilds with the eps that its files have, and a fork may too."""
    if own not in dialects.NEWEST_FIRST or yaml_key(network) is None or unknown_parts(network):
        return []
    return [
        f"The model has BatchNorm eps {norm.eps:g}, and stock train.py rebuilds it with {norm_eps.REBUILT_EPS:g}, "
        "which changes what it computes. --target rescales the weights so that it does not."
        for norm in norm_eps.other_norms(network)[:1]
    ]


class Operation:
    """Rewrites `networks` (the model, and its EMA) in place, and keeps what the report and the check need."""

    def __init__(
        self,
        networks: Mapping[str, Block],
        request: Request,
        parsers: Sequence[Dialect],
        training: TrainingState | None = None,
        has_weights: bool = True,
        exact_dtype: torch.dtype | None = torch.float32,
    ) -> None:
        self.networks, self.request = networks, request
        self.network, *others = networks.values()
        for other in others:
            check_same_architecture(self.network, other)
        self.originals = {label: clone(network) for label, network in networks.items()}
        self.baselines = self.originals  # what the exact rewrites must reproduce
        self.costs_before = cost.layer_costs(self.network)
        blueprint, remark = read_blueprint(self.network, parsers)
        self.notes = [*filter(None, [remark]), *([] if request.target else anchor_warnings(self.network))]
        self.changes: list[Change] = []
        self.engine = Engine(list(networks.values()), blueprint, training, has_weights, exact_dtype)
        count = len(self.network.model)
        self.relation = conversion.Correspondence(untouched(count), range(count))
        self.release: Release | None = None
        self.focus_doubt = focus_order_doubt(list(networks.values())[-1]) if has_weights else None
        if request.target:
            retarget.check_expressible(self.network, RELEASES[request.target])
            self.release = None if is_ultralytics_own(self.network) else RELEASES[request.target]

    def run(self) -> None:
        request, release = self.request, self.release
        if missing := [index for index in request.layers or () if index >= len(self.network.model)]:
            raise RequestError(f"There is no layer {missing[0]}. `yolosurgery inspect` lists the layers.")
        if release and request.spp == "sppf" and "SPPF" not in release.kinds:
            raise RequestError(f"{release.name} has no SPPF. Leave out --spp sppf, or use --target v6.0 or later.")
        for rewrite in request.rewrites():
            if rewrite.lossy:
                self._rewrite(rewrite)
        if self.changes:
            self.baselines = {label: clone(network) for label, network in self.networks.items()}
            numbers = [place.origin.start for place in self.engine.places]
            self.relation = conversion.Correspondence(untouched(len(numbers)), numbers)
        if release:
            self._apply(merged_head.plan, f"--target {release.name}")
            if release.optimizer_layout and yaml_key(self.network):  # it trains, and rebuilds the model to do so
                self._apply(norm_eps.plan, f"--target {release.name}")
        for rewrite in request.rewrites():
            if not rewrite.lossy:
                self._rewrite(rewrite)
        if release:
            self._fit_release(release)
        elif request.target:
            self.notes.append("--target ultralytics: this is already a model of the ultralytics package.")
        self._write_yaml()
        freezing.follow(self.engine.networks, self.engine.places)
        self.engine.training = None  # its owner has it; we need not keep it in memory

    def check_focus_order(self, in_own_code: bool) -> None:
        """Our check runs stock's Focus on both sides, so it cannot see that a fork's is another."""
        restacks = any(change.option.startswith("--stem") for change in self.changes)
        if self.focus_doubt is None or not (restacks or self.request.target):
            return
        if self.request.target or not all(change.exact for change in self.changes):
            # With these, --repo never runs OLD, and need not be the code that trained it.
            raise RequestError(
                f"{self.focus_doubt} With --target or a lossy option, not even --repo can check that. First convert "
                "with only --stem conv and --repo, naming the code that trained it; then convert the result."
            )
        if not in_own_code:
            raise RequestError(
                f"{self.focus_doubt} Rewritten as stock's, it could give a wrong model that still passes the check. "
                "Run convert with --repo, naming the code that trained it."
            )
        self.notes.append(f"{self.focus_doubt} The verdict holds only if --repo is the code that trained it.")

    def _fit_release(self, release: Release) -> None:
        if "SPPF" not in release.kinds:
            self._apply(lambda site: spp.plan(site, Request(spp="spp")), f"--target {release.name}")
        for network in self.networks.values():
            retarget.wire_portably(network)
        if blueprint := self.engine.blueprint:
            blueprint.dialect = release.dialect
            if release.optimizer_layout:
                blueprint.drop_channel_multiple()
            blueprint.use_named_head_arguments(self.network)
            blueprint.config.update(retarget.yaml_updates(self.network, release))
        self.notes += retarget.fine_tuning_notes(self.network, release)

    def _write_yaml(self) -> None:
        blueprint = self.engine.blueprint
        if blueprint is None or not (self.changes or self.release):
            return
        self.engine.write_yaml()
        if self.release is None and blueprint.dialect in dialects.NEWEST_FIRST:
            config = vars(self.network)[yaml_key(self.network) or ""]
            if layers := blueprint.unportable_layers(self.network, config, dialects.NEWEST_FIRST):
                self.notes.append(
                    f"Releases spell the yaml row of new {layer_list(layers)} differently. It is written for "
                    f"{blueprint.dialect.name}; to train in another release, add --target."
                )
            if self.request.act:
                self.notes.append("Training keeps the new activation in v7.0 and later; earlier releases ignore it.")
        if self.release is None and blueprint.dialect is dialects.V1:
            self.notes.append(
                "v1.0 loads this model, but its yaml parser may not read the new rows. To train, add --target."
            )

    def _rewrite(self, rewrite: Rewrite) -> None:
        label = self.request.label(rewrite)
        outcomes = self._apply(rewrites.planner(rewrite, self.request), label, not rewrite.lossy)
        kinds = {type(outcome) for _, _, outcome in outcomes}
        left: dict[tuple[str, str], list[int]] = {}
        for number, name, outcome in outcomes:
            if isinstance(outcome, LeftAlone):
                left.setdefault((name, outcome.reason), []).append(number)
        skipped = [f"{layer_list(numbers)} ({name}): {reason}" for (name, reason), numbers in left.items()]
        if rewrite.must_match and not kinds & {Edit, Already}:
            where = f" to {skipped[0]}" if skipped else f": {rewrite.if_absent}"
            raise RequestError(f"{label} cannot be applied{where}. `yolosurgery inspect` shows which options apply.")
        self.notes += [f"{label} left alone {line}." for line in skipped]
        if Edit not in kinds:
            how = next((o.how for _, _, o in outcomes if isinstance(o, Already)), rewrite.if_absent)
            self.notes.append(f"{label} changed nothing: {'already, ' * (Already in kinds)}{how}.")
        elif self.request.spp == "sppf" and rewrite.option == "spp" and not self.request.target:
            self.notes.append("SPPF exists from YOLOv5 v6.0 on; earlier releases will not load this file.")

    def _blocks(self) -> list[BlockInfo]:
        return block_infos(self.network)

    def _apply(self, plan: Plan, label: str, exact: bool = True) -> list[tuple[int, str, Outcome]]:
        """Gives each outcome with the number that the user knows its layer by, and the layer's class."""
        earlier, before = self.engine.places, self._blocks()
        names = [layer_name(layer) for layer in self.network.model]
        outcomes, places = self.engine.apply(plan, label)
        edits = {index: edit for index, edit in outcomes.items() if isinstance(edit, Edit) and edit.becomes}
        after = self._blocks() if edits else before
        for index, edit in edits.items():
            numbers = sorted({n for place in earlier[index : index + edit.replaces] for n in place.origin})
            old = before[index : index + edit.replaces]
            new = [block for block, place in zip(after, places, strict=True) if place.origin.start == index]
            if (
                edit.summary
                and self.changes
                and (self.changes[-1].option, self.changes[-1].after) == (label, edit.summary[1])
            ):
                self.changes[-1].layers += numbers
            elif edit.summary:
                self.changes.append(Change(label, exact, numbers, *edit.summary))
            else:
                self.changes.append(Change(label, exact, numbers, in_a_line(old), in_a_line(new), old, new))
            if edit.note and edit.note not in self.notes:
                self.notes.append(edit.note)
        if exact:
            places = [place.through(self.relation.places) for place in places]
            self.relation = replace(self.relation, places=places, kept_classes=self.engine.kept_classes)
        return [(earlier[index].origin.start, names[index], outcome) for index, outcome in outcomes.items()]

    def report(self, results: Mapping[str, Block] | None, source: FileInfo | None) -> Conversion:
        """Measure `results`, the models as they will be delivered. A yaml has none."""
        parity = conversion.check(self.baselines, results, self.relation) if results else None
        passed = parity is None or parity.passed
        costs_after = cost.layer_costs(self.network, with_shapes=passed)  # a wrong model's layers may not fit together
        for change in self.changes:
            change.cost_before = cost.total([self.costs_before[number] for number in change.layers])
            places = zip(costs_after, self.engine.places, strict=True)
            change.cost_after = cost.total([c for c, place in places if place.origin.start in change.layers])
        report = Conversion(
            passed=passed,
            source=source,
            output=None,
            changes=self.changes,
            notes=self.notes,
            unknown_blocks=unknown_parts(self.network),
            cost_before=cost.total(self.costs_before),
            cost_after=cost.total(costs_after),
            parity=parity,
        )
        if results and report.passed and self.baselines is not self.originals:
            label = list(results)[-1]
            report.lossy_difference = conversion.difference(
                self.originals[label], results[label], self.relation.kept_classes
            )
        return report
