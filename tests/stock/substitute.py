"""A substitute for `Session` where no YOLOv5 release is installed. CI never uses it."""

from pathlib import Path

import pytest
import yaml

import yolosurgery
from tests import material
from yolosurgery.yamls.build import build


class Substitute:
    """Answers three of `inside.py`'s functions with our own parser and forward pass. Any other skips the test."""

    def __init__(self, release):
        self.release = release

    def predict(self, path, inputs, loader=None):
        return [material.our_outputs(path, images) for images in inputs]

    def rebuild(self, path, images):
        stored = yolosurgery.load(path).weights.trained.root
        model = build(stored.yaml).root
        saved = stored.state_dict()
        needed = model.state_dict()
        fitting = {key: value for key, value in saved.items() if key in needed and value.shape == needed[key].shape}
        model.load_state_dict(fitting, strict=False)
        left_out = sorted(key for key in {*saved, *needed} - set(fitting) if "anchor_grid" not in key)
        return left_out, material.our_outputs(model, images)

    def shapes_of_yaml(self, path):
        model = build(yaml.safe_load(Path(path).read_text())).root
        return {key: tuple(value.shape) for key, value in model.state_dict().items()}

    def close(self):
        pass

    def __getattr__(self, name):
        pytest.skip(f"needs YOLOv5 {self.release} (docs/development.md)")
