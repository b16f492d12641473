"""Evaluation of trained networks and untrained controls with the same linear head."""

import argparse
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

import hebbjax as hj
from experiments import common, data, head

FOLD_COUNT = 10


class Network(NamedTuple):
    """A network's name, and its candidate feature extractors, of which validation selects one."""

    name: str
    stacks: list[hj.Stack]


class Accuracy(NamedTuple):
    """Accuracies in percent."""

    validation: float
    test: float


class ManualResult(NamedTuple):
    """The manual's accuracy and lead over the best control, their tolerance, and the paper's."""

    accuracy: float
    lead: float
    tolerance: float
    published: float | None = None


class _Candidate(NamedTuple):
    stack: hj.Stack
    folds: list[head.Fold]
    statistics: head.FeatureStatistics
    tuning: head.TuningResult


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = common.create_parser(description)
    parser.add_argument("--seeds", type=int, default=1, help="number of random seeds to run")
    return parser


def _extract_folds(
    stack: hj.Stack, images: np.ndarray, labels: np.ndarray, mirror: bool
) -> list[head.Fold]:
    """Return float16 features. With `mirror`, each fold's second half is its flipped images."""
    feature_shape = stack(images[:1]).shape[1:]
    fold_indices = np.array_split(np.arange(len(images)), FOLD_COUNT)
    folds = []
    for indices in tqdm(fold_indices, desc="features", leave=False):
        fold_images, fold_labels = images[indices], labels[indices]
        if mirror:
            fold_images = np.concatenate([fold_images, fold_images[:, :, ::-1]])
            fold_labels = np.tile(fold_labels, 2)
        features = stack(fold_images, out=np.empty((len(fold_images), *feature_shape), np.float16))
        folds.append(head.Fold(jnp.asarray(features), jnp.asarray(fold_labels)))
    return folds


def _validate_stack(dataset: data.ImageDataset, stack: hj.Stack, mirror: bool) -> _Candidate:
    folds = _extract_folds(stack, dataset.train_images, dataset.train_labels, mirror)
    statistics = head.compute_statistics(folds[0].features[:2000])
    return _Candidate(stack, folds, statistics, head.select_penalty(folds, statistics))


def evaluate_accuracy(
    dataset: data.ImageDataset, stacks: list[hj.Stack], mirror: bool = False
) -> Accuracy:
    """Return the accuracy of the stack that has the best validation accuracy.

    The last fold of the training images selects the stack and the head's penalty. The head is then
    fitted to all folds. With `mirror`, training also uses horizontally flipped images, and a test
    image's score is the sum over both orientations.
    """
    candidates = (_validate_stack(dataset, stack, mirror) for stack in stacks)
    best = max(candidates, key=lambda candidate: candidate.tuning.accuracy)
    W = head.fit_weights(best.folds, best.statistics, best.tuning.penalty, best.tuning.W)

    view_count = 2 if mirror else 1
    correct_count = 0
    for fold in _extract_folds(best.stack, dataset.test_images, dataset.test_labels, mirror):
        scores = head.compute_scores(W, best.statistics, fold.features)
        scores = scores.reshape(view_count, -1, head.CLASS_COUNT).sum(axis=0)
        correct_count += int(np.sum(scores.argmax(axis=1) == fold.labels[: len(scores)]))
    return Accuracy(best.tuning.accuracy, 100 * correct_count / len(dataset.test_images))


def compare_networks(
    dataset: data.ImageDataset,
    build_networks: Callable[[int], Iterable[Network]],
    seed_count: int,
    mirror: bool = False,
) -> list[float]:
    """Print each network's accuracy and time, and return the mean test accuracies in order.

    `build_networks(seed)` yields the trained network first, and then the controls.
    """
    accuracies_by_name: dict[str, list[float]] = {}
    for seed in range(seed_count):
        start_time = time.perf_counter()
        for network in build_networks(seed):
            accuracy = evaluate_accuracy(dataset, network.stacks, mirror)
            accuracies_by_name.setdefault(network.name, []).append(accuracy.test)
            minutes = (time.perf_counter() - start_time) / 60
            start_time = time.perf_counter()
            print(
                f"    seed {seed}, {network.name}: validation {accuracy.validation:.2f}%, "
                f"test {accuracy.test:.2f}%, {minutes:.1f} minutes",
                flush=True,
            )
    if seed_count > 1:
        for name, accuracies in accuracies_by_name.items():
            print(
                f"    {name}: {np.mean(accuracies):.2f}%, "
                f"from {min(accuracies):.2f} to {max(accuracies):.2f}"
            )
    return [float(np.mean(accuracies)) for accuracies in accuracies_by_name.values()]


def check_accuracies(
    report: common.Report, accuracies: list[float], manual: ManualResult | None
) -> None:
    """Check the trained network, which comes first. Without `manual`, check only that it learns."""
    accuracy, lead = accuracies[0], accuracies[0] - max(accuracies[1:])
    if manual is None:
        report.check_range("test accuracy, %", accuracy, minimum=45)
        report.check_range("points above the best control", lead, minimum=2)
        return
    tolerance = manual.tolerance
    report.check_score("test accuracy, %", accuracy, manual.accuracy, tolerance, manual.published)
    # Where the manual reports a lead, a loss to the control never passes.
    lead_tolerance = min(tolerance, manual.lead) if manual.lead > 0 else tolerance
    report.check_score("points above the best control", lead, manual.lead, lead_tolerance)
