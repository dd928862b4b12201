"""Giving each BatchNorm the eps that train.py sets when it rebuilds a model, since no yaml or state dict holds one.

γ' = γ·sqrt((var + eps') / (var + eps)) keeps the function. Moving the difference into the variance would keep it
too, but only until training measured the variance again.
"""

from yolosurgery.graph.edit import Edit, Outcome, Site
from yolosurgery.graph.maker import Derived, Maker
from yolosurgery.model.copies import clone
from yolosurgery.nn.block import Block
from yolosurgery.nn.precision import to_fp64
from yolosurgery.nn.stock import kind_of
from yolosurgery.nn.torch_layers import batch_norms_in

REBUILT_EPS = 1e-3  # in every release after v1.0


def find_norms_with_other_eps(module: Block) -> list[Block]:
    """Return the BatchNorms in a module whose eps a rebuild would change."""
    return [norm for norm in batch_norms_in(module) if kind_of(norm) and norm.eps != REBUILT_EPS]


def _build(make: Maker) -> list[Block]:
    layer = clone(make.layer)
    for norm in find_norms_with_other_eps(layer):
        variance = to_fp64(norm.running_var)
        gamma = to_fp64(norm.weight.detach())
        new_gamma = gamma * ((variance + REBUILT_EPS) / (variance + norm.eps)).sqrt()
        # fp16 cannot hold the new γ, and a BatchNorm's tensors share one dtype. So all four are widened.
        increment = make.tensor(new_gamma - gamma, make.exact_dtype)
        norm.weight = make.parameter(Derived((norm.weight,), lambda same: same, increment))
        norm.bias = make.parameter(Derived((norm.bias,), lambda same: same, increment.new_zeros(increment.shape)))
        norm.running_mean = make.tensor(norm.running_mean, make.exact_dtype)
        norm.running_var = make.tensor(variance, make.exact_dtype)
        norm.eps = REBUILT_EPS
    return [layer]


def plan(site: Site) -> Outcome:
    """Plan to change the eps of a layer's BatchNorms, if any in the model or its EMA has another."""
    if not site.has_weights:
        return None
    affected = [norm for layer in site.versions for norm in find_norms_with_other_eps(layer)]
    if not affected:
        return None
    before = f"BatchNorm eps {affected[0].eps:g}"
    after = f"eps {REBUILT_EPS:g}, as training rebuilds it, with γ rescaled"
    return Edit(_build, summary=(before, after))
