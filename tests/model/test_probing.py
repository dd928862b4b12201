"""A fork's blocks are rewritten once their own code has been shown to be stock's, and only then."""

import pytest
import torch
from torch import nn

import yolosurgery
from tests import forks, material
from yolosurgery import ParityError, RequestError
from yolosurgery.data.images import InputFormat, load_image
from yolosurgery.model import probing
from yolosurgery.nn.class_probes import ClassProbe
from yolosurgery.nn.phases import ORDERS

pytestmark = pytest.mark.slow


def rewrite_exactly(live, **options):
    """Rewrite a live model, check that its own code gives the same candidates as before, and return the report."""
    before = forks.rows(live)
    report = yolosurgery.rewrite(live, **options)
    material.assert_agree([forks.rows(live)], [before])
    assert report.parity.whole_model
    return report


def layer_names(live):
    return [type(layer).__name__ for layer in live.model]


def test_inspect_tells_which_blocks_are_stock_and_counts_the_rest():
    report = yolosurgery.inspect(forks.model())
    assert [layer.index for layer in report.layers if not layer.stock] == [5, 7, 8, 9]
    assert [layer.block.channels_out for layer in report.layers[5:9]] == [16] * 4
    attention = 2 * (16 * 4 + 4 * 16) + 16 * 16 * 40  # the shared network twice, and a convolution on each row
    assert report.layers[0].multiply_adds == 16 * 12 * 9 * 320**2
    assert report.layers[5].multiply_adds == attention
    assert report.layers[8].multiply_adds == 16 * 16 * 9 * 80**2
    assert str(forks.ORDER) in " ".join(report.notes)


def test_a_hook_on_one_block_says_nothing_of_its_class():
    live = forks.model("Plain", replace=forks.AS_STOCK)
    live.model[3].register_forward_hook(lambda module, inputs, output: 2 * output)
    assert [layer.index for layer in yolosurgery.inspect(live).layers if not layer.stock] == [3]


@pytest.mark.parametrize(("form", "kernel"), [("conv", 6), ("conv7", 7), ("conv2-3", 2)])
def test_a_reordered_focus_converts_and_comes_back(form, kernel):
    live = forks.model()
    weight = live.model[0].conv.conv.weight.clone()
    report = rewrite_exactly(live, stem=form)
    assert str(forks.ORDER) in report.notes[0]
    assert "Focus" not in layer_names(live)
    assert live.model[0].inputs == 3
    assert live.model[0].kernel == kernel
    rewrite_exactly(live, stem="focus")
    assert torch.equal(live.model[0].conv.conv.weight, weight)


@pytest.mark.parametrize("order", ORDERS[::7], ids=str)
def test_any_order_is_found(order, monkeypatch):
    monkeypatch.setattr(forks.cls("Focus"), "forward", lambda self, x: self.conv(order.space_to_depth(x)))
    rewrite_exactly(forks.model(), stem="conv")


def test_a_renamed_c3_of_irregular_widths():
    live = forks.model(replace=forks.AS_STOCK)
    report = rewrite_exactly(live, c3="full")
    assert [change.layers for change in report.changes] == [[3], [8]]
    assert "Stage" not in layer_names(live)
    assert layer_names(live).count("Bottleneck") == 2


def test_the_width_after_a_forks_block_is_measured():
    report = rewrite_exactly(forks.model(), upsample="deconv")
    assert report.changes[0].layers == [6]


@pytest.mark.parametrize("name", ["Clamped", "Dropping", "Skipping"])
def test_a_c3s_state_with_another_function_is_left(name):
    with pytest.raises(RequestError, match=rf"layer 3 \({name}\): it is not a C3"):
        yolosurgery.rewrite(forks.model(replace={3: [-1, 1, name, [16]]}), c3="full", layers=3)


def test_a_stock_name_with_another_function_is_refused(monkeypatch):
    monkeypatch.setattr(forks.cls("Focus"), "forward", lambda self, x: self.conv(forks.ORDER.space_to_depth(x - 0.5)))
    with pytest.raises(RequestError, match="computes something else than stock's.*Leave that option out"):
        yolosurgery.rewrite(forks.model(), stem="conv")


def test_the_judge_catches_a_wrong_probe_result(sample, monkeypatch):
    live = forks.of_trained(sample("crops_n"))
    monkeypatch.setattr(probing, "_probe_module", lambda block, shapes: ClassProbe(type(block)))
    with pytest.raises(ParityError, match=r"layer 0 \(Focus\)"):
        yolosurgery.rewrite(live, stem="conv")


def test_a_root_that_does_more_is_still_rewritten_and_its_other_output_checked():
    live = forks.model(root="Driving")
    with pytest.raises(RequestError, match="may depend on their numbers"):
        yolosurgery.rewrite(live, c3="full")
    report = yolosurgery.rewrite(live, stem="conv")
    assert report.parity.whole_model
    assert "further outputs: output 0" in [output.name for output in report.parity.outputs]


def test_probing_leaves_the_model_and_the_random_state_alone():
    live = forks.model(replace={3: [-1, 1, "Dropping", [16]]}).train()
    state = {key: value.clone() for key, value in live.state_dict().items()}
    random_state = torch.get_rng_state()
    yolosurgery.inspect(live)
    assert all(torch.equal(value, state[key]) for key, value in live.state_dict().items())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(part.training for part in live.modules())


@pytest.mark.parametrize(
    ("head", "columns"), [("Detect", [*range(9), 11, 9]), ("Pose", [*range(5), 7, 5, 8, 9, 10, 11])]
)
def test_classes_in_a_forks_head(head, columns):
    live = forks.model(head)
    before = forks.rows(live)
    yolosurgery.rewrite(live, classes="bird,cat")
    material.assert_agree([forks.rows(live)], [before[..., columns]])
    assert live.names == ["bird", "cat"]
    assert live.model[-1].no == 11


@pytest.mark.parametrize(
    ("head", "why"), [("Alike", "does not show which come first"), ("Counting", "once it is narrowed")]
)
def test_classes_are_refused_in_a_forks_head_that_cannot_be_cut(head, why):
    with pytest.raises(RequestError, match=why):
        yolosurgery.rewrite(forks.model(head), classes="bird,cat")


def test_act_swaps_what_it_knows_and_lists_the_rest():
    live = forks.model(replace={3: [-1, 1, "Branches", []], 8: [-1, 1, "Tokens", []]})
    report = yolosurgery.rewrite(live, act="relu", allow_lossy=True)
    branches = live.model[3]
    attention = live.model[5]
    assert {type(act) for act in (attention.shared[1], branches.wide[2], branches.nonlinearity)} == {nn.ReLU}
    assert nn.SiLU not in map(type, live.modules())
    assert type(attention.gate) is nn.Sigmoid
    assert type(attention.hard.clip) is nn.ReLU6
    assert [note for note in report.notes if note.startswith("--act left")] == [
        "--act left Sigmoid, as it gates or weighs (layer 5).",
        "--act left HardGate, as it is the fork's own (layer 5).",
        "--act left gelu(), which the code of Attention calls (layer 5).",
        "--act left ReLU6, as it gates or weighs (layers 7, 8).",
    ]


def test_a_conv_that_ignores_its_activation_is_not_stock(monkeypatch):
    monkeypatch.setattr(forks.cls("Conv"), "forward", lambda self, x: nn.functional.silu(self.bn(self.conv(x))))
    report = yolosurgery.rewrite(forks.model(), act="relu", allow_lossy=True)
    assert "--act left silu(), which the code of Conv calls (layers 0, 1, 2, 3, 4)." in report.notes


def test_recovery_fits_a_forks_blocks(quick):
    live = forks.model(root="Driving")
    recovery = yolosurgery.rewrite(live, act="relu", **quick).recovery
    assert recovery.after.score > recovery.before.score + 0.2


def test_a_trained_fork_recovers_its_landmarks_too(shared, brief):
    live = forks.of_trained(shared("crops_n"))
    photos = sorted((material.SHARED / "crops/train/images").iterdir())[::130]
    unseen = sorted((material.SHARED / "crops/valid/images").iterdir())[::40]
    images = torch.cat([load_image(path, InputFormat((128, 128), 3, None, False)).tensor for path in unseen])
    landmarks = live(images)[0][..., -4:]
    recovery = yolosurgery.rewrite(live, act="relu", recover=photos, imgsz=128, steps=0, device="cpu").recovery
    assert recovery.before.score < 0.2
    assert recovery.after.score > 0.5
    assert (live(images)[0][..., -4:] - landmarks).abs().mean() < 1
