"""The form in which a YOLOv5 model is stored for the ultralytics package: in that package's classes alone.

ultralytics runs `pip install` for any module that a checkpoint names and it cannot import, so such a file must name
none of ours. In memory, the model has the anchor-based head and the yaml that all rewrites know, under the classes of
`backends/ultralytics_models.py`. It is changed to the stored form when it is written, and back when it is read.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import nn

from yolosurgery.errors import OutputError, RequestError
from yolosurgery.flags import flag
from yolosurgery.model.copies import clone, eval_copy
from yolosurgery.model.network import Network, saved_layers
from yolosurgery.model.weights import Weights
from yolosurgery.nn import family, heads, ultralytics_head
from yolosurgery.nn.block import (
    ADAPTER_MODULE,
    Block,
    catch_model_errors,
    class_name,
    class_path,
    make_sequential,
    tensors_in,
)
from yolosurgery.nn.roots import IMAGENET_MEAN_STD
from yolosurgery.nn.standin import Opaque, RecordedCall, stand_in_class
from yolosurgery.nn.stock import has_hooks
from yolosurgery.nn.ultralytics_head import ClassFinder
from yolosurgery.yamls import ultralytics_yaml

_TASKS_MODULE = "ultralytics.nn.tasks"
_CLASSIFIER = "NormalisingClassifier"
_STORED_ROOT_CLASSES = {
    "AnchorDetectionModel": "DetectionModel",
    "AnchorSegmentationModel": "SegmentationModel",
    _CLASSIFIER: "ClassificationModel",
}
_ADAPTER_ROOT_CLASSES = {stored: adapter for adapter, stored in _STORED_ROOT_CLASSES.items()}
# Test-time augmentation trims the outermost levels with this method, which assumes that each level has half the
# resolution of the one before. With one level for each anchor it would drop all the full-size predictions.
_TRIMMING_METHOD = "_clip_augmented"
# `__builtin__` is the name of `builtins` in the pickle protocol that torch uses.
_PACKAGES_BESIDE_ULTRALYTICS = {"ultralytics", "torch", "torchvision", "numpy", "__builtin__", *sys.stdlib_module_names}
_MAX_ANCHORS = 64  # on one level, as in a stock Detect
_TRIAL_MAP_SIZE = (3, 5)
_TRIAL_TOLERANCE = 1e-6  # in fp64; a GLU's open gate is 1 − 2e-9


def _class_finder(network: Network) -> ClassFinder:
    if network.is_from_file:
        return stand_in_class
    return lambda module, name: getattr(import_module(module), name)


def _set_layers(root: Block, layers: list[Block], shift: int = 0) -> None:
    """Give the root these layers. `shift` is how far the existing ones have moved."""
    for index, layer in enumerate(layers):
        sources = [layer.f] if isinstance(layer.f, int) else layer.f
        sources = [source + shift if source >= 0 else source for source in sources]
        layer.f = sources[0] if isinstance(layer.f, int) else sources
        layer.i = index
    root.model = make_sequential(*layers)
    root.model.training = root.training
    root.save = sorted(set(saved_layers(layers)))


def _as_layer(module: Block, sources: int | list[int]) -> Block:
    """Give a module the attributes that a yaml parser gives each layer."""
    module.f = sources
    module.type = ".".join(class_path(module))
    module.np = sum(parameter.numel() for parameter in module.parameters())
    return module


def _build_normalisation() -> Block:
    """Return a layer that normalises RGB in 0..1 with ImageNet's mean and standard deviation."""
    mean, std = (torch.tensor(values, device="cpu") for values in IMAGENET_MEAN_STD)
    weight = nn.Parameter(torch.diag(1 / std)[..., None, None], requires_grad=False)
    return _as_layer(family.make_conv2d(weight, nn.Parameter(-mean / std, requires_grad=False)), -1)


def _is_normalisation(layer: Block) -> bool:
    expected = _build_normalisation()
    if type(layer) is not nn.Conv2d or has_hooks(layer) or layer.extra_repr() != expected.extra_repr():
        return False
    # ultralytics saves a model in fp16.
    tensor_pairs = zip(layer.parameters(), expected.parameters(), strict=True)
    return all(a.cpu().equal(b) or a.cpu().float().equal(b.half().float()) for a, b in tensor_pairs)


def _check_expressed_head(original: Block, expressed: Block, input_widths: list[int]) -> None:
    """Run both heads on random features, and raise OutputError unless they predict the same."""
    generator = torch.Generator().manual_seed(0)
    features = [
        torch.randn(1, width, *_TRIAL_MAP_SIZE, generator=generator, dtype=torch.float64, device="cpu")
        for width in input_widths
    ]
    anchor_head = heads.AnchorDetect(eval_copy(original, dtype=torch.float64))
    inputs = [x for x in features for _ in range(anchor_head.na)]
    with catch_model_errors("The model's head cannot be run"):
        expected = next(tensors_in(anchor_head.forward(features)))
        found = ultralytics_head.predict(eval_copy(expressed, dtype=torch.float64), inputs)
    is_close = torch.allclose(found, expected, _TRIAL_TOLERANCE, _TRIAL_TOLERANCE * float(anchor_head.stride.max()))
    if not is_close and expected.isfinite().all():  # the judge reports weights that are not finite
        raise OutputError("The head computed something else in ultralytics' classes, so it was not saved.")


def _store_head(network: Network) -> None:
    head = network.head
    if not isinstance(head.block, heads.AnchorDetect) or not ultralytics_head.can_express(head.block):
        raise RequestError(
            f"ultralytics' own classes cannot compute this model's head. Use {flag('--target', 'v7.0')}, or "
            "`yolosurgery export --layout ultralytics`."
        )
    expressed = ultralytics_head.express(head.block, _class_finder(network))
    _check_expressed_head(head.module, expressed, head.input_widths)
    *layers, _ = network.layers
    sources = [source for source in network.sources(len(layers)) for _ in range(head.candidates_per_cell)]
    _set_layers(network.root, [*layers, _as_layer(expressed, sources)])
    vars(network.root)[_TRIMMING_METHOD] = nn.Identity()


def _store(network: Network) -> None:
    """Change a model from the form that it has in memory to the stored one, in place."""
    root = network.root
    adapter_class = class_name(root)
    config = ultralytics_yaml.for_ultralytics(network).config
    if adapter_class == _CLASSIFIER:
        normalisation = _build_normalisation().to(next(root.parameters()).device).train(root.training)
        _set_layers(root, [normalisation, *network.layers], shift=1)
    else:
        _store_head(network)
    vars(root)["yaml"] = config
    root.__class__ = _class_finder(network)(_TASKS_MODULE, _STORED_ROOT_CLASSES[adapter_class])


def _restore_head(network: Network) -> bool:
    *layers, expressed = network.layers
    sources = vars(expressed).get("f")
    levels = vars(expressed).get("nl")
    if not (isinstance(sources, list) and sources and type(levels) is int and len(sources) == levels):
        return False
    # The anchors of one level share its input and its stride. Two levels of a merged model may share those too, and
    # regrouping them computes the same.
    for anchor_count in range(min(sources.count(sources[0]), _MAX_ANCHORS), 0, -1):
        level_sources = sources[::anchor_count]
        if sources != [source for source in level_sources for _ in range(anchor_count)]:
            continue
        head = ultralytics_head.restore(expressed, anchor_count, _class_finder(network))
        if head is not None:
            _set_layers(network.root, [*layers, _as_layer(head, level_sources)])
            vars(network.root).pop(_TRIMMING_METHOD, None)
            return True
    return False


def _restore_classifier(network: Network) -> bool:
    normalisation, *layers = network.layers
    if not _is_normalisation(normalisation) or network.consumers(0) != [1]:
        return False
    _set_layers(network.root, layers, shift=-1)
    return True


def may_be_stored_form(network: Network) -> bool:
    """Return whether a model has the root class and the first or last layer of the stored form."""
    python_module, root_class = class_path(network.root)
    if python_module != _TASKS_MODULE or root_class not in _ADAPTER_ROOT_CLASSES:
        return False
    if _ADAPTER_ROOT_CLASSES[root_class] == _CLASSIFIER:
        return type(network.layers[0]) is nn.Conv2d
    bins = vars(network.head.module).get("reg_max")
    return type(bins) is int and bins == 1


def _has_numbered_sources(layer: Block) -> bool:
    """Return whether a layer's `f` holds only numbers. The lint skips that for a root class that it does not know."""
    sources = vars(layer).get("f")
    return all(type(source) is int for source in (sources if isinstance(sources, list | tuple) else [sources]))


def restore(network: Network) -> bool:
    """Change a model from the stored form to the one in memory, in place, and return whether it was in that form.

    Any other model is left alone.
    """
    if not may_be_stored_form(network) or not all(map(_has_numbered_sources, network.layers)):
        return False
    root = network.root
    adapter_class = _ADAPTER_ROOT_CLASSES[class_name(root)]
    restore_layers = _restore_classifier if adapter_class == _CLASSIFIER else _restore_head
    if not restore_layers(network):
        return False
    root.__class__ = _class_finder(network)(ADAPTER_MODULE, adapter_class)
    config = ultralytics_yaml.for_yolov5(network)
    vars(root).pop("yaml", None)
    if config:
        vars(root)["yaml"] = config
    return True


@contextmanager
def restored(weights: Weights) -> Iterator[None]:
    """Give live models that are in the stored form the other one, for the length of the block."""
    networks = [network for network in weights if restore(network)]
    try:
        yield
    finally:
        for network in networks:
            _store(network)


def _is_foreign(python_module: str) -> bool:
    return python_module.partition(".")[0] not in _PACKAGES_BESIDE_ULTRALYTICS


def _holds_foreign_object(value: Any) -> bool:
    """Return whether unpickling this record of a training run would import a package that ultralytics may lack."""
    if isinstance(value, dict):
        return any(map(_holds_foreign_object, [*value, *value.values()]))
    if isinstance(value, list | tuple | set | frozenset):
        return any(map(_holds_foreign_object, value))
    if isinstance(value, RecordedCall):
        return _holds_foreign_object(vars(value))
    if isinstance(value, Opaque | nn.Module) and _holds_foreign_object(vars(value)):
        return True
    return _is_foreign(class_path(value)[0])


def _drop_foreign_objects(state: dict[Any, Any], kept: tuple[str, ...]) -> None:
    for key, value in list(state.items()):
        if key not in kept and _holds_foreign_object(value):
            del state[key]


def _refuse_foreign_blocks(network: Network, only_ours: bool) -> None:
    for layer in network.layers:
        for module in layer.modules():
            python_module, name = class_path(module)
            package = python_module.partition(".")[0]
            if not _is_foreign(package) or (only_ours and package != "yolosurgery"):
                continue
            advice = f"Use {flag('--target', 'v7.0')}, or `yolosurgery export --layout ultralytics`."
            if name == "FullBottleneck":
                advice = f"{flag('--c3', 'full')} makes full bottlenecks of ultralytics' own blocks."
            raise RequestError(
                f"ultralytics has no {name} (layer {layer.i}), and would run `pip install {package}` on any machine "
                f"that opens the file without it. {advice}"
            )


def to_stored_content(content: dict[Any, Any]) -> dict[Any, Any]:
    """Return a checkpoint dict as it is to be written. The original is not changed.

    Raises RequestError if ultralytics would try to install a package in order to load it.
    """
    stored = dict(content)
    model_keys = tuple(key for key, value in content.items() if isinstance(value, nn.Module))
    for key in model_keys:
        python_module = class_path(content[key])[0]
        if python_module == ADAPTER_MODULE:
            network = Network(clone(content[key]))
            _store(network)
            _refuse_foreign_blocks(network, only_ours=False)
            _drop_foreign_objects(vars(network.root), kept=("_modules",))
            _drop_foreign_objects(stored, kept=model_keys)
            stored[key] = network.root
        elif python_module == _TASKS_MODULE:
            _refuse_foreign_blocks(Network(content[key]), only_ours=True)
    return stored
