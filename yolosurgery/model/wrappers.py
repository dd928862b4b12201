"""What people save or pass in place of a model: torch.hub's wrapper, DataParallel, a ModelEMA, an Ensemble."""

from itertools import filterfalse
from typing import Any

from torch import nn

from yolosurgery.errors import InputError, counted
from yolosurgery.nn.block import Block, class_name


def unwrap(model: object) -> Block:
    """The module behind a ModelEMA, or the model itself."""
    model = model if isinstance(model, nn.Module) else getattr(model, "ema", model)
    if not isinstance(model, nn.Module):
        raise InputError(
            f"Expected a YOLOv5 model or its ModelEMA, not a {type(model).__name__}. Pass the module itself."
        )
    return model


def _no_model(chain: list[Any]) -> InputError:
    if class_name(chain[-1]) == "Ensemble":
        members = counted(len(chain[-1]._modules), "model")
        return InputError(
            f"this is an Ensemble of {members}, whose boxes are pooled. Give each on its own: use the files that it "
            "was loaded from, or in YOLOv5 write torch.save({'model': ensemble[0]}, 'first.pt') and so on."
        )
    return InputError(f"{class_name(chain[0])} is not a YOLOv5 model: it has no sequence of layers under `.model`.")


def holders(model: Block) -> list[Block]:
    """From a model down to its root: torch.hub and ultralytics wrap it under `.model`, DataParallel under `.module`."""
    chain: list[Any] = [model]
    while True:
        children = chain[-1]._modules
        inner = next((children[key] for key in ("model", "module", "_orig_mod") if key in children), None)
        if not isinstance(inner, nn.Module):
            raise _no_model(chain)
        if type(inner) is nn.Sequential and len(inner) > 0 and None not in inner._modules.values():
            return chain
        chain.append(inner)


def refresh_wrappers(model: Block) -> None:
    """Wrappers keep their own copies of some of the root's attributes."""
    *wrappers, root = holders(model)
    for wrapper in wrappers:
        for name in {"names", "nc", "yaml"} & vars(wrapper).keys() & vars(root).keys():
            vars(wrapper)[name] = vars(root)[name]


def check_is_all_there(model: Block) -> None:
    """For whatever runs the root alone."""
    for wrapper in filterfalse(only_wraps, holders(model)[:-1]):
        raise InputError(
            f"The model is inside a {class_name(wrapper)}, whose code may change its inputs or outputs. "
            "If it does not, save the model that it holds: torch.save({'model': wrapper.model}, 'inner.pt')."
        )


def only_wraps(module: Block) -> bool:
    """A fork's own class round a model may compute something, such as a normalisation, and has to stay."""
    known = ("AutoShape", "autoShape", "DetectMultiBackend", "AutoBackend", "OptimizedModule", "YOLO")
    names = [class_name(cls) for cls in type(module).__mro__]
    return any(name in known or name.endswith("DataParallel") for name in names)
