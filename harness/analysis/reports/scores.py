"""A score in words, with what would have made it fail."""

from harness.core.verdict import Score


def subject_of(score: Score) -> str:
    return f"{score.task} ({score.metric})" if score.task else score.name


def bounds_of(score: Score) -> str:
    parts = []
    if score.fails_below is not None:
        allowed = f"min {score.min:g}, so it " if score.fails_below != score.min else ""
        parts.append(f"{allowed}fails below {score.fails_below:.4g}")
    if score.max is not None:
        parts.append(f"fails above {score.max:g}")
    if score.reference_value is not None:
        samples = f"{score.worse} samples worse, {score.better} better"
        parts.append(f"{score.reference} scores {score.reference_value:.4g} ({samples})")
    elif score.reference:
        parts.append(f"not compared with {score.reference}")
    if score.visible_drop is not None:
        parts.append(f"a drop of {score.visible_drop:.3g} would have failed")
    return "; ".join(parts) or "not checked, since it has no bound"


def in_words(score: Score) -> str:
    samples = f" on {score.samples} samples" if score.samples else ""
    return f"{subject_of(score)} is {score.value:.4g}{samples}; {bounds_of(score)}"
