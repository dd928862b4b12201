"""Checkpoints that are built once, since an export never changes its source."""

import pytest

import yolosurgery
from tests import tiny


def save_once(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "model.pt"
    yolosurgery.save({"epoch": -1, "model": model, "optimizer": None}, path)
    return path


@pytest.fixture(scope="session")
def detector(tmp_path_factory):
    """A small seeded Focus detector with three classes, in fp16."""
    return save_once(tiny.model().half(), tmp_path_factory)


@pytest.fixture(scope="session")
def segmenter(tmp_path_factory):
    return save_once(tiny.segmenter(), tmp_path_factory)


@pytest.fixture(scope="session")
def anchor_free(tmp_path_factory):
    return save_once(tiny.anchor_free(), tmp_path_factory)


@pytest.fixture(scope="session")
def ultralytics_segmenter(segmenter):
    path = segmenter.with_name("for_ultralytics.pt")
    yolosurgery.convert(segmenter, path, target="ultralytics")
    return path
