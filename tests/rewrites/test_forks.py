import pytest

import yolosurgery
from tests import tiny
from tests.faults import plant_in_stem, swap_phases
from tests.tiny import stem_of
from yolosurgery import InputError, ParityError, RequestError
from yolosurgery.checkpoint.equality import find_first_difference


@pytest.fixture
def fork(shared, saved):
    """A file with one unknown block. Its trained stem shows that its Focus is stock's."""
    model = tiny.model()
    model.model[0].conv.conv.weight.data = stem_of(shared("crops_n"))
    tiny.make_foreign(model.model[4], "Attention")
    model.model[4].heads = 4
    return saved(model)


def test_a_stock_focus_among_unknown_blocks(fork, cli, tmp_path):
    result = cli("convert", fork, tmp_path / "new.pt")
    assert result.exit_code == 0
    assert "The whole model was not run" in result.stdout
    assert "models.common.Attention (layer 4)" in result.stdout
    old, new = (yolosurgery.load(path).model.model for path in (fork, tmp_path / "new.pt"))
    assert type(new[0]).__name__ == "Conv"
    assert find_first_difference(old[4], new[4]) is None


def test_the_block_check_can_fail(fork, converted, monkeypatch):
    plant_in_stem(monkeypatch, swap_phases)
    with pytest.raises(ParityError, match="layer 0"):
        converted(fork)


def test_an_unknown_block_is_never_run(fork):
    with pytest.raises(InputError, match="models.common.Attention cannot be run"):
        yolosurgery.load(fork).model(tiny.images())


def test_a_focus_that_is_not_stock_is_refused(shared, converted):
    with pytest.raises(RequestError, match=r"layer 0 \(Focus\): it is not stock .*`contract`"):
        converted(shared("focus_ghost_pose"))


def test_the_rest_of_that_fork_can_still_be_rewritten(shared, convert):
    _, report = convert(shared("focus_ghost_pose"), upsample="deconv")
    assert len(report.changes) == 2
    assert not report.parity.whole_model


@pytest.mark.parametrize(
    "spoil",
    [lambda focus: setattr(focus, "order", [0, 2, 1, 3]), lambda focus: tiny.make_foreign(focus, "Focus", "my.blocks")],
)
def test_a_class_name_proves_nothing(saved, converted, spoil):
    model = tiny.model()
    spoil(model.model[0])
    with pytest.raises(RequestError, match="not stock"):
        converted(saved(model))


def test_an_unknown_root_is_rewritten_but_never_renumbered(shared, converted):
    with pytest.raises(RequestError, match="may stack the pixels in another order. Pass repo="):
        converted(shared("pruned_stock_c3"), stem="focus")
    path = converted(shared("pruned_stock_c3"), stem="conv7")
    tiny.assert_same_tensors(shared("pruned_stock_c3"), converted(path, stem="conv"))
    with pytest.raises(RequestError, match="root class yolo_pruned.ModelPruned is not stock"):
        converted(shared("pruned_stock_c3"), stem="conv2-3")


def test_yolov7_is_not_mistaken_for_yolov5(shared, converted):
    assert len(yolosurgery.inspect(shared("not_v5_yolov7_lite_t")).unknown_blocks) == 5
    with pytest.raises(RequestError, match="This is YOLOv7"):
        converted(shared("not_v5_yolov7_lite_t"))
