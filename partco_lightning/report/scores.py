"""The class-balanced scores and those of each domain, for the terminal and for the report."""

from partco_lightning.metrics import GROUPS
from partco_lightning.report.outcome import Outcome, Scores

_BALANCED = "balanced_"
_COLUMNS = (*GROUPS, *(_BALANCED + group for group in GROUPS))
_DOMAINS_SAID = 20


def further_scores(outcome: Outcome) -> list[str]:
    """The lines that follow the usual accuracy."""
    overall = outcome.scores()
    if overall["all"] is None:
        return []
    lines = [f"Class-balanced: {_listed(overall, _BALANCED)}."]
    domains = list(outcome.scores_by_domain().items())
    for name, scores in domains[:_DOMAINS_SAID]:
        lines.append(
            f"Domain {name}, {scores['images']:,} images: {_listed(scores)}. "
            f"Class-balanced: {_listed(scores, _BALANCED)}."
        )
    if len(domains) > _DOMAINS_SAID:
        lines.append(f"metrics.json has all {len(domains):,} domains.")
    if set(outcome.table.known) != set(outcome.record.known):
        lines.append("Old means this dataset's Old classes. The model was trained with others.")
    return lines


def score_rows(outcome: Outcome) -> list[tuple[str, float | None, list[float | None]]]:
    """A name, a number of images and six scores: overall, and then for each domain."""
    overall = outcome.scores()
    if overall["all"] is None:
        return []
    _, classes = outcome.scored
    rows = [("Overall", {"images": len(classes), **overall}), *outcome.scores_by_domain().items()]
    return [(name, row["images"], [row[column] for column in _COLUMNS]) for name, row in rows]


def _listed(scores: Scores, prefix: str = "") -> str:
    named = {group.title(): scores[prefix + group] for group in GROUPS}
    return ", ".join(f"{name} {score:.1f}" for name, score in named.items() if score is not None)
