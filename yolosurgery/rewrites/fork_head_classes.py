"""Keeping and adding classes in a fork's custom head, wherever its code puts them.

Gradients show which entries of which parameters reach the first class's column and no other. Each further class follows
that one. The new head is then run beside the original, and is used only if it gives the kept columns.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from yolosurgery.errors import RunError
from yolosurgery.graph.edit import Build, Refusal
from yolosurgery.graph.maker import Derived, select_entries
from yolosurgery.model.copies import clone, eval_copy, trainable_copy
from yolosurgery.model.head import SUPPRESSED_LOGIT, Head
from yolosurgery.model.probing import isolated_run, seeded_noise
from yolosurgery.nn.block import Block, catch_model_errors, tensors_in

_BOX_AND_OBJECTNESS = 5  # columns
_COUNT_ATTRIBUTES = re.compile(r"nc|no|no_\w+|\w*classes|channel")  # the names that may hold a count of columns


@dataclass(frozen=True)
class _ClassAxis:
    """The dimension of one parameter that holds the classes, and what it has once they are changed."""

    dimension: int
    entries: list[int | None]  # for each new entry, the old one, or None for a new class
    filler: float  # the value of a new class

    def select(self, parameter: Tensor) -> Derived:
        """Describe the parameter with the new classes."""
        return select_entries(parameter, self.entries, torch.tensor(self.filler), self.dimension)


def _reindex_entries(
    size: int, class_starts: Sequence[int], class_count: int, old_classes: Sequence[int | None]
) -> list[int | None]:
    """Return the old index of each entry, once `old_classes` replace the run of classes at each start.

    Entries that are no class keep their order.
    """
    later_classes = {start + offset for start in class_starts for offset in range(1, class_count)}
    entries: list[int | None] = []
    for index in range(size):
        if index in later_classes:
            continue
        if index in class_starts:
            entries += [None if old is None else index + old for old in old_classes]
        else:
            entries.append(index)
    return entries


def _new_class_value(head_module: Block, parameter_name: str) -> float:
    """Return what a parameter holds for a new class. The parity check finds out whether that class is silent."""
    if parameter_name.endswith("bias"):
        return SUPPRESSED_LOGIT
    owner = head_module.get_submodule(parameter_name.rpartition(".")[0])
    return 0.0 if isinstance(owner, nn.Conv2d) else 1.0  # what is neither a bias nor a kernel is taken for a gain


def _find_class_axes(head: Head, first_class_column: int, old_classes: Sequence[int | None]) -> dict[str, _ClassAxis]:
    """Find, by their gradients, the parameters that have entries for each class. Keys are their names."""
    assert head.fork_probe and head.classes
    copy = Head(trainable_copy(head.module).eval())
    names, parameters = zip(*copy.module.named_parameters(), strict=True)
    with torch.enable_grad():
        outputs = copy.run_as_in_training(seeded_noise(list(head.fork_probe.input_shapes)))
        levels = [output for output in outputs if output.ndim == 5]  # (batch, anchors, height, width, columns)
        mixes = seeded_noise([level.shape for level in levels])
        column_sums = sum((level * mix).flatten(0, 3).sum(0) for level, mix in zip(levels, mixes, strict=True))
        assert isinstance(column_sums, Tensor)
        gradients_of = partial(torch.autograd.grad, column_sums, parameters, retain_graph=True, materialize_grads=True)
        is_first_class = (torch.arange(len(column_sums)) == first_class_column).float()
        of_first_class = gradients_of(is_first_class)
        of_other_columns = gradients_of(1 - is_first_class)

    axes = {}
    for name, first_gradient, other_gradient in zip(names, of_first_class, of_other_columns, strict=True):
        for dimension, size in enumerate(first_gradient.shape):
            reaches_only_first = _any_along(first_gradient, dimension) & ~_any_along(other_gradient, dimension)
            class_starts = reaches_only_first.nonzero().flatten().tolist()
            if class_starts and class_starts[-1] + head.classes <= size:
                entries = _reindex_entries(size, class_starts, head.classes, old_classes)
                axes[name] = _ClassAxis(dimension, entries, _new_class_value(head.module, name))
    return axes


def _any_along(tensor: Tensor, dimension: int) -> Tensor:
    """Return, for each entry along one dimension, whether any of its elements is not zero."""
    return tensor.movedim(dimension, 0).reshape(tensor.shape[dimension], -1).any(1)


def _map_column_counts(head_module: Block, class_count: int) -> dict[int, int]:
    """Return the new value of each number that a head may store and that depends on its number of classes."""
    old_count = head_module.nc
    new_counts = {}
    for anchors in (head_module.na, 1):
        for other_columns in (head_module.no - old_count, _BOX_AND_OBJECTNESS, 0):
            new_counts[anchors * (old_count + other_columns)] = anchors * (class_count + other_columns)
    return new_counts


def _copy_with_classes(
    head_module: Block,
    axes: Mapping[str, _ClassAxis],
    class_count: int,
    make_parameter: Callable[[Derived], Tensor],
) -> Block:
    """Return a copy of a head with the new classes in its parameters, and with its stored counts to match."""
    copy = clone(head_module)
    new_counts = _map_column_counts(copy, class_count)
    for prefix, module in copy.named_modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if axis := axes.get(f"{prefix}.{name}".lstrip(".")):
                setattr(module, name, make_parameter(axis.select(parameter)))
        if isinstance(module, nn.Conv2d):
            module.out_channels = len(module.weight)
        for name, value in vars(module).items():
            if _COUNT_ATTRIBUTES.fullmatch(name) and type(value) is int:
                vars(module)[name] = new_counts.get(value, value)
    return copy


def _predict(head_module: Block, features: list[Tensor]) -> Tensor:
    """Return a head's decoded rows, (batch, candidates, columns)."""
    with catch_model_errors("it does not run once it is narrowed"):
        outputs = eval_copy(head_module)([x.clone() for x in features])
        return next(tensors_in(outputs))


def _has_kept_columns(original_rows: Tensor, new_rows: Tensor, columns: Sequence[int | None]) -> bool:
    """Return whether the new rows repeat the original's. `columns` has each new column's old index, if any."""
    if new_rows.shape != (*original_rows.shape[:-1], len(columns)):
        return False
    in_new = [index for index, old in enumerate(columns) if old is not None]
    in_original = [old for old in columns if old is not None]
    return torch.allclose(original_rows[..., in_original], new_rows[..., in_new], rtol=1e-4, atol=1e-4)


def plan_fork_head(head: Head, old_classes: Sequence[int | None]) -> Build | Refusal:
    """Return the build of a fork's head with other classes, once a trial has shown that it works.

    `old_classes` has the present index of each class, or None if it is new.
    """
    assert head.fork_probe and head.classes
    if None in old_classes:
        advice = "Let its own train.py make a new head"
    else:
        advice = "Filter the classes after the model instead"
    if head.fork_probe.classes_come_last is None:
        return Refusal(
            f"its code treats its {head.extra_columns} extra columns as it treats the classes, so it does not show "
            "which come first",
            advice,
        )
    first_class_column = _BOX_AND_OBJECTNESS + (head.extra_columns if head.fork_probe.classes_come_last else 0)
    class_count = len(old_classes)
    try:
        with isolated_run(), catch_model_errors("its columns cannot be followed to its weights"):
            axes = _find_class_axes(head, first_class_column, old_classes)
            features = seeded_noise(list(head.fork_probe.input_shapes))
            trial = _copy_with_classes(head.module, axes, class_count, lambda derived: nn.Parameter(derived.value()))
            original_rows = _predict(head.module, features)
            trial_rows = _predict(trial, features)
    except RunError as error:
        return Refusal(str(error).rstrip("."), advice)
    columns = _reindex_entries(head.module.no, [first_class_column], head.classes, old_classes)
    if not _has_kept_columns(original_rows, trial_rows, columns):
        return Refusal("its code gives other values once it has other classes", advice)
    return lambda make: [_copy_with_classes(make.layer, axes, class_count, make.parameter)]
