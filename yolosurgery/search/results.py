"""Turning the search's measurements into its report."""

from dataclasses import replace

from yolosurgery.parity.judge import judge_failed_search
from yolosurgery.results import (
    Candidate,
    ClassResult,
    FileInfo,
    Optimization,
    Precision,
    SearchSettings,
    SkippedImage,
)
from yolosurgery.search.delivery import Delivered
from yolosurgery.search.explorer import Explorer
from yolosurgery.search.goal import MIN_ACCURACY_GAIN
from yolosurgery.search.variants import Trial


def _to_candidate(trial: Trial, float_precision: Precision) -> Candidate:
    return Candidate(
        description=trial.description,
        image_size=list(trial.size),
        precision="int8" if trial.variant.int8 else float_precision,
        cost=trial.speed.cost,
        speedup=trial.speed.speedup,
        speedup_interval=trial.speed.interval,
        accuracy=trial.accuracy.overall.map50_95.b,
        drop=trial.drop,
        file_bytes=trial.file_bytes,
    )


def _beats(trial: Trial, other: Trial) -> bool:
    """Return whether a candidate is faster or more accurate than another, and worse in neither."""
    if trial.speed.speedup == other.speed.speedup:  # a trained model takes the timing of its short trial
        return trial.drop < other.drop
    return trial.speed.speedup > other.speed.speedup and trial.drop <= other.drop


def list_candidates(explorer: Explorer, baseline: Trial, chosen: Trial | None) -> list[Candidate]:
    """Return the baseline, and then the other candidates from slow to fast."""
    goal = explorer.goal
    others = sorted((trial for trial in explorer.trials if trial is not baseline), key=lambda each: each.speed.speedup)
    usable = [baseline, *(trial for trial in others if not goal.why_unusable(trial))]

    def is_worth_having(trial: Trial) -> bool:
        is_beaten = any(_beats(other, trial) for other in usable)
        return trial is chosen or not (is_beaten or goal.why_unusable(trial))

    return [replace(_to_candidate(baseline, "fp32"), is_worth_having=is_worth_having(baseline))] + [
        replace(
            _to_candidate(trial, explorer.builder.float_precision),
            meets_goal=goal.is_met_by(trial),
            is_worth_having=is_worth_having(trial),
            is_chosen=trial is chosen,
            rejection=goal.why_unusable(trial),
        )
        for trial in others
    ]


def notes_on_passed_over(explorer: Explorer, chosen: Trial) -> list[str]:
    """Return a note if another candidate that meets a goal for speed has a better estimate than the chosen one."""
    rivals = [trial for trial in explorer.trials if trial.gain_from_confidence and explorer.goal.is_met_by(trial)]
    rival = min(rivals, key=lambda trial: trial.drop, default=chosen)
    if not explorer.goal.speedup or rival.drop >= chosen.drop - MIN_ACCURACY_GAIN:
        return []
    return [
        f"{rival.description} has a better estimate, but only because the model is more confident at that size. "
        "That does not prove it more accurate, so it was not chosen. Pass --data to compare them with labels."
    ]


def build_report(
    explorer: Explorer,
    baseline: Trial,
    delivered: Delivered | None,
    source: FileInfo,
    settings: SearchSettings,
    seconds: float,
    skipped_images: list[SkippedImage],
) -> Optimization:
    """Return the report of a search, whether or not it met its goal."""
    precision = explorer.builder.float_precision
    verdict = delivered.verdict if delivered else judge_failed_search(settings.goal_speedup, settings.goal_max_map_drop)
    report = Optimization(
        verdict=verdict.word,
        findings=list(verdict.findings),
        source=source,
        settings=settings,
        candidates=list_candidates(explorer, baseline, delivered.chosen if delivered else None),
        seconds=seconds,
        stopped_by=explorer.clock.stopped_by,
        skipped_images=skipped_images,
        notes=[],
    )
    if delivered is None:
        nearest = explorer.goal.nearest_of(explorer.trials)
        return replace(report, nearest=_to_candidate(nearest, precision) if nearest else None)

    conversion = explorer.builder.convert(delivered.chosen.variant.changes).conversion
    recovery = conversion.recovery if conversion else None
    notes = notes_on_passed_over(explorer, delivered.chosen)
    if recovery and recovery.steps < recovery.planned_steps:
        notes.append(f"Its training ended at step {recovery.steps}, so the first command would give other weights.")
    if strides := delivered.chosen.variant.changes.strides:
        notes.append(
            f"The new model detects only at strides {' and '.join(map(str, strides))}, so it may miss objects that are "
            "smaller or larger than those in these photos. --without levels keeps every detection level."
        )
    return replace(
        report,
        notes=notes,
        output=delivered.export.output,
        checkpoint=delivered.checkpoint,
        image_list=delivered.image_list,
        result=replace(
            _to_candidate(delivered.result, precision), meets_goal=True, is_worth_having=True, is_chosen=True
        ),
        classes=[
            ClassResult(entry.name, entry.instances, entry.map50_95.a, entry.map50_95.b)
            for entry in delivered.result.accuracy.classes
        ],
        commands=delivered.commands,
        export=delivered.export,
    )
