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
from yolosurgery.model.network import UNKNOWN_HOME, Network
from yolosurgery.model.probing import probe_classes, undisturbed
from yolosurgery.nn.block import Block, class_name, class_path, running
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike
from yolosurgery.yamls import build, text
from yolosurgery.yamls.parser import rows_of

Config = dict[Any, Any]
OwnParser = Callable[[Config], Block]


def read_yaml(given: PathLike | Mapping[str, Any]) -> Config:
    if isinstance(given, Mapping):
        return _checked(deepcopy(dict(given)))
    if not files.is_yaml(given):
        raise RequestError(
            f"{flag('--cfg')} takes a model yaml, and {given} does not end in .yaml. Name the architecture's file."
        )
    with files.reading(given) as path:
        return _checked(build.read_config(path))


def _checked(config: Config) -> Config:
    """Its head then reads the classes and the anchors from their keys, where they can be set."""
    if not (rows := rows_of(config)):
        raise InputError("the yaml has no rows. Name a model yaml.")
    text.refuse_code(config)
    arguments = rows[-1][3]
    for key, value in zip(("nc", "anchors"), arguments, strict=False):
        if isinstance(value, list) or (type(value) is int and (key == "nc" or "anchors" in config)):
            config[key], arguments[("nc", "anchors").index(key)] = value, key
    return config


def _initialise(root: Block) -> None:
    for part in root.modules():
        if hasattr(type(part), "reset_parameters"):
            part.reset_parameters()
            continue
        for parameter in part.parameters(recurse=False):
            bound = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.0
            parameter.uniform_(-bound, bound)


def _by_our_parser(config: Config) -> Network:
    try:
        network = build.build(deepcopy(config))
    except InputError as error:
        raise type(error)(f"The yaml of {flag('--cfg')} cannot be built: {error}") from error
    for index, layer in enumerate(network.layers):
        if class_path(layer)[0] == UNKNOWN_HOME:
            raise RequestError(
                f"Row {index} of the yaml is {class_name(layer)}, which stock YOLOv5 does not have. "
                f"Pass {flag('--repo')} with the folder of the code that defines it."
            )
    _initialise(network.root)
    return network


def _by_own_parser(config: Config, parser: OwnParser) -> Network:
    advice = "Check that this is the code with the yaml's blocks, and that its train.py takes the yaml."
    with (
        running(f"The repo's own parser cannot build the yaml of {flag('--cfg')}", advice),
        redirect_stdout(io.StringIO()),
    ):
        network = Network(trainable_copy(parser(deepcopy(config))))  # a copy: v7.0 shares its activation among models
    probe_classes(network)
    return network


def parser_of(network: Network) -> OwnParser | None:
    """That of a live model's repo. Its Conv class keeps the activation that it had, whatever the yaml names."""

    def parse(config: Config) -> Block:
        classes = {type(part) for part in network.root.modules()}
        defaults = {cls: vars(cls)["default_act"] for cls in classes if "default_act" in vars(cls)}
        try:
            return type(network.root)(config)  # type: ignore[call-arg]
        finally:
            for cls, activation in defaults.items():
                cls.default_act = activation

    return None if network.is_from_file else parse


def untrained(config: Config, parser: OwnParser | None) -> Network:
    """With seeded weights, in fp32 and in eval mode."""
    with undisturbed():
        torch.default_generator.manual_seed(0)
        network = _by_own_parser(config, parser) if parser else _by_our_parser(config)
    network.root.eval()
    return network
