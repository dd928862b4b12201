"""The untrained model that a user's yaml describes, built by our parser or by that of a live model's repo."""

import io
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from copy import deepcopy
from typing import Any

import torch

from yolosurgery.errors import InputError, RequestError
from yolosurgery.flags import flag
from yolosurgery.model.copies import trainable_copy
from yolosurgery.model.network import UNKNOWN_MODULE, Network
from yolosurgery.model.probing import isolated_run, probe_classes
from yolosurgery.nn.block import Block, catch_model_errors, class_name, class_path
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike
from yolosurgery.yamls import build, text
from yolosurgery.yamls.parser import rows_of

Config = dict[Any, Any]  # the content of a model yaml
RepoParser = Callable[[Config], Block]  # builds a model with the code of the user's repo


def read_yaml(given: PathLike | Mapping[str, Any]) -> Config:
    """Return a checked copy of the model yaml that --cfg gives, as a path or as a dict."""
    if isinstance(given, Mapping):
        return _check_and_normalise(deepcopy(dict(given)))
    if not files.is_yaml(given):
        raise RequestError(
            f"{flag('--cfg')} takes a model yaml, and {given} does not end in .yaml. Name the architecture's file."
        )
    with files.reading(given) as path:
        return _check_and_normalise(build.read_config(path))


def _check_and_normalise(config: Config) -> Config:
    """Check a yaml, and move any literal class count or anchors from the head's row to the keys where we set them."""
    rows = rows_of(config)
    if not rows:
        raise InputError("the yaml has no rows. Name a model yaml.")
    text.refuse_code(config)
    head_arguments = rows[-1][3]
    for position, (key, value) in enumerate(zip(("nc", "anchors"), head_arguments, strict=False)):
        # Only in a yaml with anchors is a number in the second place their count.
        is_count = type(value) is int and (key == "nc" or "anchors" in config)
        if is_count or isinstance(value, list):
            config[key] = value
            head_arguments[position] = key
    return config


def _initialise_parameters(root: Block) -> None:
    """Initialise parameters as torch does. A stand-in has no `reset_parameters`, and gets the like."""
    for module in root.modules():
        if hasattr(type(module), "reset_parameters"):
            module.reset_parameters()
            continue
        for parameter in module.parameters(recurse=False):
            bound = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.0
            parameter.uniform_(-bound, bound)


def _build_with_our_parser(config: Config) -> Network:
    try:
        network = build.build(deepcopy(config))
    except InputError as error:
        raise type(error)(f"The yaml of {flag('--cfg')} cannot be built: {error}") from error
    for index, layer in enumerate(network.layers):
        if class_path(layer)[0] == UNKNOWN_MODULE:
            raise RequestError(
                f"Row {index} of the yaml is {class_name(layer)}, which stock YOLOv5 does not have. "
                f"Pass {flag('--repo')} with the folder of the code that defines it."
            )
    _initialise_parameters(network.root)
    return network


def _build_with_repo_parser(config: Config, parser: RepoParser) -> Network:
    advice = "Check that this is the code with the yaml's blocks, and that its train.py takes the yaml."
    with (
        catch_model_errors(f"The repo's own parser cannot build the yaml of {flag('--cfg')}", advice),
        redirect_stdout(io.StringIO()),
    ):
        model = parser(deepcopy(config))
        network = Network(trainable_copy(model))  # a copy, since v7.0 shares one activation among all its models
    probe_classes(network)
    return network


def find_repo_parser(network: Network) -> RepoParser | None:
    """Return the parser of a live model's repo, or None for a model that was read from a file.

    Parsing a yaml that names an activation sets it on the Conv class. The returned parser undoes that.
    """
    if network.is_from_file:
        return None

    def parse(config: Config) -> Block:
        classes = {type(module) for module in network.root.modules()}
        default_acts = {cls: vars(cls)["default_act"] for cls in classes if "default_act" in vars(cls)}
        try:
            return type(network.root)(config)  # type: ignore[call-arg]
        finally:
            for cls, activation in default_acts.items():
                cls.default_act = activation

    return parse


def build_untrained(config: Config, parser: RepoParser | None) -> Network:
    """Build a yaml's model with seeded weights, in fp32 and in eval mode. Without a `parser`, ours builds it."""
    with isolated_run():
        torch.default_generator.manual_seed(0)
        network = _build_with_repo_parser(config, parser) if parser else _build_with_our_parser(config)
    network.root.eval()
    return network
