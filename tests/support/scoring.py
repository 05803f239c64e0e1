"""Accuracy from a run's predictions.csv, computed without the package's own metric."""

from pathlib import Path

from scipy.optimize import linear_sum_assignment
from sklearn.metrics.cluster import contingency_matrix

from tests.support.commands import rows


def class_in_name(path):
    """The class of a synthetic photograph, with which its file's name begins."""
    return int(Path(path).name.partition("_")[0])


def accuracy(run, true_class=class_in_name):
    """The percentage of images that the best one-to-one matching of clusters gets right."""
    classes = [true_class(row["path"]) for row in rows(run)]
    clusters = [row["cluster"] for row in rows(run)]
    counts = contingency_matrix(classes, clusters)
    matching = linear_sum_assignment(counts, maximize=True)
    return 100 * counts[matching].sum() / counts.sum()
