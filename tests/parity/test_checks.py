"""Each of the judge's checks, on synthetic evidence: it finds the fault that it exists for, and nothing without it."""

import importlib
import json
import math
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from tests import endings, synthetic, tiny
from tests.synthetic import Detector, after_nms, conversion, shift, verification
from yolosurgery.backends.torch_runner import TorchRunner
from yolosurgery.errors import RunError
from yolosurgery.model.network import Network
from yolosurgery.parity import checks
from yolosurgery.parity.checks import (
    accuracy,
    goal,
    graphs,
    int8,
    layers,
    lossy,
    metadata,
    nms,
    outputs,
    recovery,
    runners,
)
from yolosurgery.parity.checks import conversion as conversion_checks
from yolosurgery.parity.evidence import (
    AccuracyEvidence,
    CandidateEvidence,
    ConversionScope,
    DamagedLayer,
    LayerProblem,
    LossyEvidence,
    RecoveryEvidence,
)
from yolosurgery.parity.metrics.kernels import ChangedKernel
from yolosurgery.parity.metrics.layer_isolation import IsolatedLayers
from yolosurgery.parity.metrics.statistics import CandidateStatistics
from yolosurgery.report.findings import sentence
from yolosurgery.results import (
    AccuracyEstimate,
    Agreement,
    ClassEstimate,
    DetectionCounts,
    LayerDifference,
    Recovery,
    Statistic,
)

OBJECTNESS = 4  # the column


def quantised(on_logits=lambda logits: logits, **measurements):
    """An INT8 B whose layers were matched to A's, and add a usual amount of noise."""
    measurements = {"isolated_layers": isolated(0.03), **measurements}
    return verification(Detector("int8", on_logits=on_logits), **measurements)


def isolated(noise):
    return IsolatedLayers([LayerDifference(7, 7, "Conv", noise)], CandidateStatistics(1 / 128))


def validated(**measurements):
    """The same, with its mAP measured on enough images."""
    return quantised(accuracy=synthetic.accuracy(), images=16, **measurements)


def noisy(factor, name="box sizes"):
    return [Statistic("model", name, "noise", 0.1 * factor, 0.1, "cells", "")]


def with_counts(**counts):
    evidence = verification()
    evidence.detections.counts = DetectionCounts(**counts)
    return evidence


def with_layer_error(layer, error, **measurements):
    """Evidence with a torch model as A, whose head reads layers 5 and 8."""
    a = TorchRunner.named("a.pt", Network(tiny.model()))
    errors = [] if layer is None else [LayerDifference(layer, layer, "Conv", error)]
    return verification(a, a, layer_errors=lambda outputs_differ: errors, **measurements)


def with_best_class(on_logits):
    """Both models have the same logits, and B gives only each box's best class."""
    b = Detector(on_logits=on_logits, on_rows=lambda rows: endings.best_class(rows)[0])
    return verification(b, Detector(on_logits=on_logits))


def runner_with(**attributes):
    runner = Detector()
    vars(runner).update(attributes)
    return runner


def with_free_size(on_logits):
    b = Detector(on_logits=on_logits)
    b.declares_shapes = True
    return verification(b)


def wrong_at_other_sizes(logits):
    return logits if logits.shape[1] == 160 else shift(0, 1.0)(logits)


def crashing_unless(shape):
    def check(logits):
        if logits.shape[:2] != shape:
            raise RunError("It cannot reshape its input.")
        return logits

    return check


def nan_dog(logits):
    return logits.index_fill(2, torch.tensor(6), math.nan)


def capped_dog(ceiling):
    return lambda logits: logits.clamp(max=torch.tensor([99] * 6 + [math.log(ceiling / (1 - ceiling)), 99]))


def segmenters(on_masks):
    return verification(Detector("int8", on_masks=on_masks), Detector(on_masks=torch.clone))


def lossy_outputs(change):
    evidence = LossyEvidence()
    logits = synthetic.logits_of(synthetic.images())
    evidence.errors.add(synthetic.prediction(logits), synthetic.prediction(change(logits)))
    return evidence


def recovered(has_masks=False, agreement=0.9, **fields):
    scored = Agreement(agreement, DetectionCounts())
    estimate = AccuracyEstimate(0.9, 0.85, [])
    good = Recovery([], 40, 8, [], [64, 64], 8, 0, "cpu", "float32", 9, 9, 9, [], scored, scored, None, None, estimate)
    return RecoveryEvidence(replace(good, **fields), has_masks)


def unlimited(a, b, classes=None):
    return synthetic.accuracy(a, b, math.inf, classes)


class Case(NamedTuple):
    check: Callable
    evidence: Callable  # builds it, so that collecting the tests stays quick
    expected: str  # "severity code" for each finding, joined by commas; empty for none


def candidate(measured, speedup=2, is_classifier=False):
    return CandidateEvidence(speedup, measured, 2, is_classifier)


def two_classes(cat, dog):
    return [synthetic.class_accuracy("cat", 100, 0.8, cat), synthetic.class_accuracy("dog", 100, 0.8, dog)]


CASES = [
    # Outputs
    Case(outputs.check_worst_errors, verification, ""),
    Case(
        outputs.check_worst_errors,
        lambda: verification(Detector(on_logits=shift(6, 0.01))),
        "failure output_differs",
    ),
    Case(outputs.check_worst_errors, lambda: quantised(shift(6, 0.01)), ""),
    Case(outputs.check_worst_errors, lambda: quantised(nan_dog), "failure output_differs"),
    Case(outputs.check_detections, lambda: with_counts(matched=9, borderline=2), ""),
    Case(outputs.check_detections, lambda: with_counts(matched=9, lost=1), "failure detections_differ"),
    Case(outputs.check_objectness_resolution, quantised, ""),
    Case(
        outputs.check_objectness_resolution,
        lambda: verification(Detector("int8", on_logits=shift(4, -200)), Detector(on_logits=shift(4, -9))),
        "doubt objectness_unresolved",
    ),
    Case(outputs.check_statistics, lambda: quantised(lambda logits: logits + synthetic.noise(logits, 0.05)), ""),
    Case(outputs.check_statistics, lambda: quantised(shift(OBJECTNESS, -1.5)), "failure statistic_over_limit"),
    Case(outputs.check_statistics, lambda: quantised(statistics=noisy(1.5)), ""),
    Case(outputs.check_statistics, lambda: quantised(statistics=noisy(2.5)), "failure statistic_over_limit"),
    Case(outputs.check_rounding_noise, lambda: quantised(statistics=noisy(0.9)), ""),
    Case(outputs.check_rounding_noise, lambda: quantised(statistics=noisy(1.5)), "doubt int8_noisy"),
    Case(outputs.check_rounding_noise, lambda: validated(statistics=noisy(1.5)), ""),
    Case(
        outputs.check_rounding_noise,
        lambda: validated(statistics=noisy(1.5, "mask prototypes")),
        "doubt noise_not_seen_by_map",
    ),
    Case(outputs.check_best_classes, lambda: with_best_class(lambda logits: logits), ""),
    Case(
        outputs.check_best_classes,
        lambda: with_best_class(shift(7, -20)),
        "doubt too_few_classes, limitation some_classes_only",
    ),
    # Graphs that end in NMS
    Case(nms.check_rounding, lambda: after_nms("fp16"), ""),
    Case(nms.check_rounding, lambda: after_nms("int8"), "doubt int8_after_nms"),
    Case(nms.check_rounding, lambda: after_nms("int8", accuracy=synthetic.accuracy(), images=16), ""),
    Case(nms.check_batch, lambda: after_nms(fixed_batch=None), ""),
    Case(
        nms.check_batch,
        lambda: after_nms(on_logits=lambda logits: logits[:1].expand_as(logits), fixed_batch=None),
        "failure batch_detections_differ",
    ),
    Case(
        nms.check_batch,
        lambda: after_nms(on_logits=crashing_unless((1, 160)), fixed_batch=None),
        "failure batch_crashed",
    ),
    Case(nms.check_free_size, after_nms, ""),
    Case(nms.check_free_size, lambda: after_nms(on_logits=wrong_at_other_sizes), "failure other_size_differs"),
    Case(nms.check_enough_detections, after_nms, ""),
    Case(nms.check_enough_detections, lambda: after_nms(inputs=1), "doubt too_few_detections"),
    Case(nms.check_enough_detections, lambda: after_nms("fp16"), "doubt too_few_detections"),
    Case(nms.check_enough_detections, lambda: after_nms(detected_classes={0, 2}), "doubt too_few_classes"),
    Case(nms.check_scope, after_nms, "limitation detections_only"),
    Case(nms.check_scope, lambda: after_nms(verified_before="candidates"), "note verified_before_nms"),
    # Accuracy
    Case(accuracy.check_map, lambda: verification(accuracy=synthetic.accuracy(0.8, 0.79)), ""),
    Case(
        accuracy.check_map,
        lambda: verification(accuracy=synthetic.accuracy(0.8, 0.77)),
        "failure map_dropped, failure map_dropped",
    ),
    Case(accuracy.check_map, lambda: verification(accuracy=synthetic.accuracy(0, 0)), "note reference_map_too_low"),
    Case(accuracy.check_map, lambda: quantised(accuracy=synthetic.accuracy(0, 0)), "doubt reference_map_too_low"),
    Case(accuracy.check_map_gate, lambda: AccuracyEvidence(synthetic.accuracy(), images=9, skipped=9), ""),
    Case(
        accuracy.check_map_gate,
        lambda: AccuracyEvidence(synthetic.accuracy(), images=9, skipped=10),
        "doubt most_images_skipped",
    ),
    Case(
        accuracy.check_map_gate,
        lambda: AccuracyEvidence(synthetic.accuracy(0.2, 0, limit=0.3), images=9, skipped=0),
        "doubt map_limit_unreachable",
    ),
    Case(accuracy.check_map_at_trained_size, lambda: validated(accuracy_at_trained_size=synthetic.accuracy()), ""),
    Case(
        accuracy.check_map_at_trained_size,
        lambda: validated(accuracy_at_trained_size=synthetic.accuracy(0.9, 0.8)),
        "failure map_dropped, failure map_dropped",
    ),
    # INT8
    Case(int8.check_layers_are_matched, quantised, "note only_head_isolated"),
    Case(int8.check_layers_are_matched, verification, ""),
    Case(
        int8.check_layers_are_matched,
        lambda: quantised(isolated_layers=IsolatedLayers([], None)),
        "doubt layers_not_matched",
    ),
    Case(
        int8.check_layers_are_matched,
        lambda: validated(isolated_layers=IsolatedLayers([], None)),
        "note layers_not_matched",
    ),
    Case(int8.check_layer_noise, quantised, ""),
    Case(int8.check_layer_noise, lambda: quantised(isolated_layers=isolated(0.3)), "failure layer_too_noisy"),
    Case(int8.check_layer_noise, lambda: validated(isolated_layers=isolated(0.3)), "note layer_too_noisy"),
    Case(int8.check_hidden_layers, quantised, ""),
    Case(int8.check_hidden_layers, lambda: quantised(isolated_layers=None), "doubt too_few_confident_boxes"),
    Case(int8.check_hidden_layers, lambda: quantised(isolated_layers=None, inputs=6), "note layers_hidden"),
    Case(int8.check_kernels, quantised, ""),
    Case(int8.check_kernels, lambda: quantised(changed_kernel=ChangedKernel("conv", 6)), "doubt kernel_differs"),
    Case(int8.check_kernels, lambda: validated(changed_kernel=ChangedKernel("conv", 6)), "note kernel_differs"),
    Case(int8.check_mask_alignment, lambda: segmenters(lambda masks: masks + synthetic.noise(masks, 0.01)), ""),
    Case(int8.check_mask_alignment, lambda: segmenters(lambda masks: masks.roll(1, 3)), "failure masks_shifted"),
    Case(int8.check_common_mistakes, lambda: quantised(lambda logits: logits + synthetic.noise(logits, 0.05)), ""),
    Case(
        int8.check_common_mistakes,
        lambda: verification(Detector("int8", on_images=lambda images: images.flip(1))),
        "failure closer_with_mistake",
    ),
    # Layers
    Case(layers.check_input_independent_model, verification, ""),
    Case(
        layers.check_input_independent_model,
        lambda: verification(Detector(on_images=torch.zeros_like), Detector(on_images=torch.zeros_like)),
        "doubt input_independent",
    ),
    Case(
        layers.check_input_independent_model,
        lambda: with_layer_error(2, 0.1, is_input_independent=True),
        "failure input_independent_layers_differ",
    ),
    Case(
        layers.check_input_independent_model,
        lambda: with_layer_error(2, 0.0, is_input_independent=True),
        "note input_independent_layers_agree",
    ),
    Case(layers.check_head_features, lambda: with_layer_error(8, 0.0), ""),
    Case(layers.check_head_features, lambda: with_layer_error(8, 0.1), "failure head_features_differ"),
    Case(layers.check_head_features, lambda: with_layer_error(2, 0.1), "note layer_differs_locally"),
    # Graphs
    Case(graphs.check_batch, lambda: verification(Detector(fixed_batch=3)), ""),
    Case(
        graphs.check_batch,
        lambda: verification(Detector(fixed_batch=3, on_logits=lambda logits: shift(6, len(logits) - 1)(logits))),
        "failure batch_output_differs",
    ),
    Case(
        graphs.check_batch,
        lambda: verification(Detector(fixed_batch=None, on_logits=crashing_unless((1, 160)))),
        "failure batch_crashed",
    ),
    Case(graphs.check_free_size, lambda: with_free_size(torch.clone), ""),
    Case(graphs.check_free_size, lambda: with_free_size(wrong_at_other_sizes), "failure other_size_differs"),
    Case(graphs.check_free_size, lambda: with_free_size(crashing_unless((1, 160))), "failure other_size_crashed"),
    Case(graphs.check_score_ceiling, verification, ""),
    Case(graphs.check_score_ceiling, lambda: verification(Detector(on_logits=capped_dog(0.6))), "doubt score_ceiling"),
    Case(
        graphs.check_score_ceiling,
        lambda: verification(Detector(on_logits=capped_dog(0.2))),
        "failure score_ceiling_hides_detections",
    ),
    # Metadata and runners
    Case(metadata.check_metadata, lambda: verification(Detector(names=["Cat", "DOG", "bird"])), ""),
    Case(
        metadata.check_metadata,
        lambda: verification(Detector(anchors=synthetic.ANCHORS * 1.01)),
        "failure metadata_differs",
    ),
    Case(metadata.check_reordered_names, verification, ""),
    Case(
        metadata.check_reordered_names,
        lambda: verification(Detector(names=["dog", "cat", "bird"])),
        "failure metadata_differs",
    ),
    Case(runners.check_runners, lambda: [Detector()], ""),
    Case(runners.check_runners, lambda: [runner_with(focus_order_doubt="Unusual.")], "doubt focus_order_unknown"),
    Case(runners.check_b_is_faithful, verification, ""),
    Case(
        runners.check_b_is_faithful,
        lambda: verification(runner_with(focus_order_doubt="Unusual.")),
        "doubt focus_order_unknown, note focus_order_unknown",
    ),
    Case(runners.check_runtime_was_real, verification, ""),
    Case(
        runners.check_runtime_was_real,
        lambda: verification(runner_with(emulated="coreml")),
        "limitation runtime_emulated",
    ),
    Case(runners.check_precision_is_known, verification, ""),
    Case(
        runners.check_precision_is_known,
        lambda: verification(runner_with(is_precision_assumed=True)),
        "note precision_assumed",
    ),
    # Exact rewrites
    Case(conversion_checks.check_rewritten_layers, lambda: conversion(layers=[LayerDifference(0, 0, "C3", 1e-6)]), ""),
    Case(
        conversion_checks.check_rewritten_layers,
        lambda: conversion(layers=[LayerDifference(0, 0, "C3", 1e-3)]),
        "failure layer_differs",
    ),
    Case(conversion_checks.check_new_model_runs, conversion, ""),
    Case(conversion_checks.check_new_model_runs, lambda: conversion(crash="Bad shape."), "failure model_crashed"),
    Case(conversion_checks.check_whole_model_was_run, conversion, ""),
    Case(
        conversion_checks.check_whole_model_was_run,
        lambda: conversion(was_run_whole=False, needs_whole_run=True),
        "limitation whole_model_not_run, doubt needs_whole_model",
    ),
    Case(conversion_checks.check_sensitivity, conversion, ""),
    Case(
        conversion_checks.check_sensitivity,
        lambda: conversion(is_input_independent=True, is_merge=True),
        "limitation output_ignores_input, doubt merged_untrained_model",
    ),
    Case(conversion_checks.check_scope, ConversionScope, ""),
    Case(
        conversion_checks.check_scope,
        lambda: ConversionScope(is_lossy=True, channels=1),
        "limitation lossy_change, limitation other_channels",
    ),
    # Lossy rewrites
    Case(lossy.check_other_layers_are_kept, LossyEvidence, ""),
    Case(
        lossy.check_other_layers_are_kept,
        lambda: LossyEvidence(DamagedLayer("model", 5, "Conv", LayerProblem("other_weights"))),
        "failure layer_damaged",
    ),
    Case(lossy.check_outputs_are_usable, lambda: lossy_outputs(shift(6, 5)), ""),
    Case(lossy.check_outputs_are_usable, lambda: lossy_outputs(nan_dog), "failure output_differs"),
    # optimize
    Case(goal.check_speedup, lambda: candidate(synthetic.accuracy()), ""),
    Case(goal.check_speedup, lambda: candidate(synthetic.accuracy(), speedup=1.9), "failure too_slow"),
    Case(goal.check_accuracy_budget, lambda: candidate(unlimited(0.8, 0.5)), ""),
    Case(
        goal.check_accuracy_budget,
        lambda: candidate(synthetic.accuracy(0.8, 0.77), is_classifier=True),
        "failure over_accuracy_budget",
    ),
    Case(
        goal.check_accuracy_budget,
        lambda: candidate(unlimited(0.8, 0.3)),
        "failure most_accuracy_lost, failure most_accuracy_lost",
    ),
    Case(goal.check_single_classes, lambda: candidate(unlimited(0.8, 0.7, two_classes(0.75, 0.65))), ""),
    Case(
        goal.check_single_classes,
        lambda: candidate(unlimited(0.8, 0.77, two_classes(0.8, 0.4))),
        "failure class_suffers",
    ),
    # Recovery
    Case(recovery.check_map_limit, lambda: recovered(accuracy=unlimited(0.8, 0.1)), ""),
    Case(
        recovery.check_map_limit,
        lambda: recovered(accuracy=synthetic.accuracy(0.8, 0.7)),
        "failure map_dropped, failure map_dropped",
    ),
    Case(recovery.check_training_helped, lambda: recovered(best_step=0), ""),
    Case(recovery.check_training_helped, lambda: recovered(best_step=None), "shortfall no_better_weights"),
    Case(recovery.check_accuracy_is_back, recovered, ""),
    Case(
        recovery.check_accuracy_is_back,
        lambda: recovered(accuracy=unlimited(0.8, 0.59)),
        "shortfall map_not_recovered",
    ),
    Case(
        recovery.check_accuracy_is_back,
        lambda: recovered(estimate=AccuracyEstimate(0.7, 0.6, [])),
        "shortfall estimate_too_low",
    ),
    Case(
        recovery.check_accuracy_is_back,
        lambda: recovered(estimate=AccuracyEstimate(0.8, 0.6, [])),
        "shortfall estimate_too_uncertain",
    ),
    Case(
        recovery.check_no_class_is_lost,
        lambda: recovered(estimate=AccuracyEstimate(0.9, 0.8, [ClassEstimate("dog", 2, 0.0)])),
        "",
    ),
    Case(
        recovery.check_no_class_is_lost,
        lambda: recovered(estimate=AccuracyEstimate(0.9, 0.8, [ClassEstimate("dog", 20, 0.05)])),
        "shortfall classes_lost",
    ),
    Case(
        recovery.check_no_class_is_lost,
        lambda: recovered(accuracy=unlimited(0.8, 0.7, [synthetic.class_accuracy("dog", 20, 0.8, 0.01)])),
        "shortfall classes_lost",
    ),
    Case(recovery.check_masks_are_back, lambda: recovered(agreement=0.4), ""),
    Case(recovery.check_masks_are_back, lambda: recovered(True, agreement=0.4), "shortfall masks_not_recovered"),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.check.__name__}: {case.expected or 'nothing'}")
def test_check(case):
    findings = list(case.check(case.evidence()))
    assert ", ".join(f"{finding.severity} {finding.code}" for finding in findings) == case.expected
    for finding in findings:
        assert sentence(finding).endswith(".")
        assert json.dumps(finding.values, default=vars)  # the values go into the JSON report


def test_every_check_has_a_case_with_a_finding_and_one_without():
    modules = [
        importlib.import_module(f"{checks.__name__}.{each.name}") for each in pkgutil.iter_modules(checks.__path__)
    ]
    defined = {value for module in modules for name, value in vars(module).items() if name.startswith("check_")}
    assert {case.check for case in CASES if case.expected} == defined
    assert {case.check for case in CASES if not case.expected} == defined - {nms.check_scope}  # it always reports


@pytest.mark.parametrize(
    ("objects", "after", "limit", "fails"),
    [
        (200, 0.6, 0.02, True),
        (200, 0.76, 0.02, False),  # within three times the limit
        (12, 0.6, 0.02, False),  # within its noise
        (12, 0.0, 0.02, True),
        (3, 0.0, 0.02, False),  # too few to measure
        (200, 0.0, 0.3, True),  # three times that limit could never be exceeded
    ],
)
def test_when_one_class_fails(objects, after, limit, fails):
    classes = [
        synthetic.class_accuracy("kept", 100, 0.8, 0.8),
        synthetic.class_accuracy("damaged", objects, 0.8, after),
    ]
    failures = accuracy.map_drops(synthetic.accuracy(limit=limit, classes=classes))
    assert [entry["name"] for failure in failures for entry in failure.values["classes"]] == ["damaged"] * fails


@pytest.mark.parametrize(
    "weakness",
    [
        {"images": 15},
        {"accuracy": synthetic.accuracy(0.04, 0.04)},
        {"accuracy": synthetic.accuracy(0.8, 0.6, limit=0.5)},
        {"skipped": [None] * 17},
    ],
    ids=["too few images", "the original finds nothing", "a large loss under a loose limit", "most images skipped"],
)
def test_a_weak_map_does_not_settle_doubts(weakness):
    evidence = validated()
    assert accuracy.is_accuracy_validated(evidence)
    vars(evidence).update(weakness)
    assert not accuracy.is_accuracy_validated(evidence)
