"""BatchNorm with the eps that train.py gives it when it rebuilds a model, since no yaml or state dict holds one.

γ' = γ·sqrt((var + eps') / (var + eps)) keeps the function. Moving the difference into the variance would keep it
too, but only until training measured the variance again.
"""

from yolosurgery.graph.edit import Edit, Outcome, Site
from yolosurgery.graph.maker import Derived, Maker
from yolosurgery.model.copies import clone
from yolosurgery.nn.block import Block
from yolosurgery.nn.precision import in_fp64
from yolosurgery.nn.stock import kind_of
from yolosurgery.nn.torch_layers import norms

REBUILT_EPS = 1e-3  # in every release after v1.0


def other_norms(module: Block) -> list[Block]:
    """The BatchNorms whose eps a rebuild would change."""
    return [norm for norm in norms(module) if kind_of(norm) and norm.eps != REBUILT_EPS]


def _build(make: Maker) -> list[Block]:
    layer = clone(make.layer)
    for norm in other_norms(layer):
        variance, weight = in_fp64(norm.running_var), in_fp64(norm.weight.detach())
        growth = weight * ((variance + REBUILT_EPS) / (variance + norm.eps)).sqrt() - weight
        # fp16 cannot hold the new γ, and a BatchNorm's tensors share one dtype.
        growth, mean, variance = (make.tensor(t, make.exact_dtype) for t in (growth, norm.running_mean, variance))
        norm.weight = make.parameter(Derived((norm.weight,), lambda tensor: tensor, growth))
        norm.bias = make.parameter(Derived((norm.bias,), lambda tensor: tensor, growth.new_zeros(growth.shape)))
        norm.running_mean, norm.running_var, norm.eps = mean, variance, REBUILT_EPS
    return [layer]


def plan(site: Site) -> Outcome:
    if not site.has_weights or not (found := [norm for layer in site.versions for norm in other_norms(layer)]):
        return None
    summary = f"BatchNorm eps {found[0].eps:g}", f"eps {REBUILT_EPS:g}, as training rebuilds it, with γ rescaled"
    return Edit(_build, summary=summary)
