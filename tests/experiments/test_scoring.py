"""Tests of the metrics with which the experiments evaluate features."""

import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics import average_precision_score
from sklearn.svm import LinearSVC

import hebbjax as hj
from experiments import biohash, common, data, head, readout

pytestmark = pytest.mark.usefixtures("usual_promotion")
DIGITS = data.load_noisy_digits(channel_count=1, noise_std=0.2)
PIXEL_STACK = hj.Stack([hj.stages.flatten])


def test_head_matches_liblinear_optimum():
    features = PIXEL_STACK(DIGITS.train_images) + 3
    labels = DIGITS.train_labels
    penalty = 1e-4
    statistics = head.compute_statistics(features[:100])
    folds = list(map(head.Fold, np.split(features, 10), np.split(labels, 10)))
    W = np.asarray(head.fit_weights(folds, statistics, penalty))
    standardized = np.asarray((features - statistics.mean) * statistics.scale, float)
    svm = LinearSVC(C=0.5 / penalty / len(features), intercept_scaling=100, tol=1e-8)
    svm.fit(standardized, labels)

    def compute_objective(weights, bias):
        margins = (2 * np.eye(10)[labels] - 1) * (standardized @ weights.T + bias)
        loss = np.sum(np.maximum(1 - margins, 0) ** 2) / len(features)
        return loss + penalty * np.sum(weights**2)

    actual = compute_objective(W[:, :-1], W[:, -1])
    expected = compute_objective(svm.coef_, svm.intercept_)
    assert actual == pytest.approx(expected, rel=2e-3)
    predictions = head.compute_scores(W, statistics, features).argmax(axis=1)
    assert np.mean(predictions == svm.predict(standardized)) > 0.99


@pytest.mark.integration
def test_readout_selects_stack_without_test_labels():
    first_row_stack = hj.Stack([PIXEL_STACK, lambda X: X * (jnp.arange(64) < 8)])
    expected = readout.evaluate_accuracy(DIGITS, [first_row_stack, PIXEL_STACK])
    assert min(expected.validation, expected.test) > 80
    mislabeled = DIGITS._replace(test_labels=(DIGITS.test_labels + 1) % 10)
    actual = readout.evaluate_accuracy(mislabeled, [PIXEL_STACK])
    assert actual.validation == expected.validation
    assert actual.test < 10


@pytest.mark.integration
def test_readout_with_mirror_is_invariant_to_horizontal_flip():
    flipped = DIGITS._replace(test_images=DIGITS.test_images[:, :, ::-1])
    expected = readout.evaluate_accuracy(DIGITS, [PIXEL_STACK], mirror=True).test
    actual = readout.evaluate_accuracy(flipped, [PIXEL_STACK], mirror=True).test
    assert actual == expected
    assert actual > 60
    assert readout.evaluate_accuracy(flipped, [PIXEL_STACK]).test < 60


def test_readout_rejects_features_that_overflow_float16():
    stack = hj.Stack([PIXEL_STACK, lambda X: 1e6 * X])
    with pytest.raises(ValueError, match="float16, which cannot hold"):
        readout.evaluate_accuracy(DIGITS, [stack])


def test_split_queries_balances_classes_and_keeps_every_image():
    task = biohash.split_queries(data.load_digits(), queries_per_class=2, seed=0)
    assert np.bincount(task.labels[: task.query_count]).tolist() == 10 * [2]
    assert len(np.unique(task.X, axis=0)) == 1797


def test_mean_average_precision_matches_sklearn_with_ties_in_database_order():
    task = biohash.split_queries(data.load_digits(), queries_per_class=2, seed=0)
    X, labels, query_count = task
    W = X[-30:]
    U = X @ W.T
    hashes = U >= np.sort(U, axis=1)[:, -3:-2]
    distances = np.sum(hashes[:query_count, None] != hashes[query_count:], axis=2)
    scores = -distances - np.linspace(0, 1, len(X) - query_count)
    is_relevant = labels[:query_count, None] == labels[query_count:]
    expected = 100 * np.mean(list(map(average_precision_score, is_relevant, scores)))
    actual = biohash.compute_mean_average_precision(W, 3, task)
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(("control_accuracy", "failure_count"), [(81.7, 0), (81.9, 1)])
def test_loss_to_the_control_fails_whatever_the_tolerance(
    control_accuracy, failure_count, tmp_path
):
    report, manual = common.Report("", tmp_path), readout.ManualResult(81.8, 0.4, tolerance=0.7)
    readout.check_accuracies(report, [81.8, control_accuracy], manual)
    assert report.failure_count == failure_count


@pytest.mark.parametrize(("control_accuracy", "failure_count"), [(82.1, 0), (82.3, 1)])
def test_reported_deficit_has_the_full_tolerance(control_accuracy, failure_count, tmp_path):
    report, manual = common.Report("", tmp_path), readout.ManualResult(81.1, -0.4, tolerance=0.7)
    readout.check_accuracies(report, [81.1, control_accuracy], manual)
    assert report.failure_count == failure_count
