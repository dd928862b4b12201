"""`make_segmenter.py DETECTOR.pt CFG.yaml OUT.pt`: a segmenter with a detector's weights, and untrained masks."""

import sys

import torch
from models.yolo import SegmentationModel
from utils.general import intersect_dicts

detector_path, cfg, output = sys.argv[1:]
detector = torch.load(detector_path, weights_only=False)["model"].float()
torch.manual_seed(0)
model = SegmentationModel(cfg).requires_grad_(False)
model.load_state_dict(intersect_dicts(detector.state_dict(), model.state_dict()), strict=False)
head = detector.model[-1]
for new, old in zip(model.model[-1].m, head.m, strict=True):
    new.weight.view(head.na, -1, old.in_channels)[:, : head.no] = old.weight.view(head.na, head.no, -1)
    new.bias.view(head.na, -1)[:, : head.no] = old.bias.view(head.na, head.no)
model.nc = head.nc  # as train.py sets it; the TensorFlow exports read it
model.names = dict(enumerate(detector.names))
torch.save({"model": model.half()}, output)
