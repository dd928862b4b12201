"""What people save or pass in place of a model: torch.hub's wrapper, DataParallel, a ModelEMA, an Ensemble."""

from torch import nn

from yolosurgery.errors import InputError, format_count
from yolosurgery.nn.block import Block, class_name

# Where torch.hub and ultralytics, DataParallel, and torch.compile keep the module that they wrap.
_INNER_MODULE_NAMES = ("model", "module", "_orig_mod")
_TRANSPARENT_WRAPPERS = ("AutoShape", "autoShape", "DetectMultiBackend", "AutoBackend", "OptimizedModule", "YOLO")


def unwrap_ema(model: object) -> Block:
    """Return the module inside a ModelEMA, or the model itself. Raises InputError if it is neither."""
    if not isinstance(model, nn.Module):
        model = getattr(model, "ema", model)
    if not isinstance(model, nn.Module):
        raise InputError(
            f"Expected a YOLOv5 model or its ModelEMA, not a {type(model).__name__}. Pass the module itself."
        )
    return model


def _no_root_error(outermost: Block, innermost: Block) -> InputError:
    if class_name(innermost) == "Ensemble":
        members = format_count(len(innermost._modules), "model")
        return InputError(
            f"this is an Ensemble of {members}, whose boxes are pooled. Give each on its own: use the files that it "
            "was loaded from, or in YOLOv5 write torch.save({'model': ensemble[0]}, 'first.pt') and so on."
        )
    return InputError(f"{class_name(outermost)} is not a YOLOv5 model: it has no sequence of layers under `.model`.")


def wrapper_chain(model: Block) -> list[Block]:
    """Return the modules from a model down to its root: any wrappers, outermost first, and then the root.

    The root is the module that holds the Sequential of layers. Raises InputError if there is none.
    """
    chain = [model]
    while True:
        children = chain[-1]._modules
        inner = next((children[name] for name in _INNER_MODULE_NAMES if name in children), None)
        if not isinstance(inner, nn.Module):
            raise _no_root_error(model, chain[-1])
        if type(inner) is nn.Sequential and len(inner) > 0 and None not in inner._modules.values():
            return chain
        chain.append(inner)


def refresh_wrappers(model: Block) -> None:
    """Update the copies that a model's wrappers keep of the root's names, class count and yaml."""
    *wrappers, root = wrapper_chain(model)
    for wrapper in wrappers:
        for name in ("names", "nc", "yaml"):
            if name in vars(wrapper) and name in vars(root):
                vars(wrapper)[name] = vars(root)[name]


def is_transparent_wrapper(module: Block) -> bool:
    """Return whether a wrapper is of a known class that can be dropped.

    A fork's class round a model may compute something, such as a normalisation, and has to stay.
    """
    names = [class_name(cls) for cls in type(module).__mro__]
    return any(name in _TRANSPARENT_WRAPPERS or name.endswith("DataParallel") for name in names)


def check_wrappers_transparent(model: Block) -> None:
    """Raise InputError if running the root alone would leave out a wrapper that may compute something."""
    for wrapper in wrapper_chain(model)[:-1]:
        if not is_transparent_wrapper(wrapper):
            raise InputError(
                f"The model is inside a {class_name(wrapper)}, whose code may change its inputs or outputs. "
                "If it does not, save the model that it holds: torch.save({'model': wrapper.model}, 'inner.pt')."
            )
