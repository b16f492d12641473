"""BioHash (Ryali et al., 2020): an image's k most active units are a hash for similarity search."""

import math
import time
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike
from matplotlib.figure import Figure
from tqdm.auto import tqdm

import hebbjax as hj
from experiments import common, data, readout
from hebbjax import plot

PUBLISHED_PRECISION = {2: 44.4, 4: 49.3, 8: 53.4, 16: 54.9, 32: 55.5}  # by hash length, on MNIST
MANUAL_PRECISION = {2: 42.4, 4: 49.5, 8: 52.9, 16: 54.2, 32: 54.8}
MANUAL_LEAD = {2: 13.6, 4: 14.2, 8: 11.4, 16: 9.0, 32: 5.9}
RULE = hj.KrotovHopfield(p=2, delta=0)
METHOD_NAMES = ("BioHash", "sampled images", "Gaussian units")
BATCH_SIZE = 100
EPOCH_COUNT = 100


class RetrievalTask(NamedTuple):
    """Images as unit rows, and their labels: first `query_count` queries, then the database."""

    X: np.ndarray
    labels: np.ndarray
    query_count: int


def split_queries(dataset: data.ImageDataset, queries_per_class: int, seed: int) -> RetrievalTask:
    images = np.concatenate([dataset.train_images, dataset.test_images])
    labels = np.concatenate([dataset.train_labels, dataset.test_labels])
    rng = np.random.default_rng(seed)
    indices = rng.permutation(len(images))
    query_indices = np.concatenate(
        [indices[labels[indices] == label][:queries_per_class] for label in np.unique(labels)]
    )
    # Shuffle again, or the database would start with the most frequent class.
    database_indices = rng.permutation(np.setdiff1d(indices, query_indices))
    indices = np.concatenate([query_indices, database_indices])
    query_count = len(query_indices)

    X = images[indices].reshape(len(images), -1)
    X -= X[query_count:].mean(axis=0, dtype=float)
    return RetrievalTask(X / np.linalg.norm(X, axis=1, keepdims=True), labels[indices], query_count)


def compute_mean_average_precision(W: ArrayLike, hash_length: int, task: RetrievalTask) -> float:
    """Return the mean average precision in percent, for a ranking by Hamming distance."""
    _, active_units = jax.lax.top_k(hj.respond(RULE, W, task.X), hash_length)
    query_hashes, database_hashes = np.split(np.asarray(active_units), [task.query_count])
    query_labels, database_labels = np.split(task.labels, [task.query_count])
    is_inactive = np.ones((np.shape(W)[0], len(database_hashes)), np.uint8)
    np.put_along_axis(is_inactive, database_hashes.T, 0, axis=0)

    average_precisions = []
    for query_hash, label in zip(query_hashes, query_labels, strict=True):
        distances = is_inactive[query_hash].sum(axis=0, dtype=np.uint8)
        ranking = distances.argsort(kind="stable")  # the database is shuffled, so ties are random
        relevant_ranks = 1 + np.flatnonzero((database_labels == label)[ranking])
        average_precisions.append(np.mean(np.arange(1, len(relevant_ranks) + 1) / relevant_ranks))
    return 100 * float(np.mean(average_precisions))


def train_weights(W: Array, X: np.ndarray, key: Array) -> Array:
    lr = optax.linear_schedule(0.02, 0, EPOCH_COUNT * math.ceil(len(X) / BATCH_SIZE))
    return hj.train(RULE, W, X, lr, batch_size=BATCH_SIZE, epochs=EPOCH_COUNT, key=key).W


def evaluate_methods(task: RetrievalTask, hash_length: int, seed: int) -> tuple[list[float], Array]:
    """Return the precision of each of `METHOD_NAMES`, and the trained weights."""
    init_key, shuffle_key = jax.random.split(jax.random.key(seed))
    unit_count = 20 * hash_length
    database = task.X[task.query_count :]
    gaussian_weights = hj.initial_weights(RULE, init_key, unit_count, task.X)
    trained_weights = train_weights(gaussian_weights, database, shuffle_key)
    precisions = [
        compute_mean_average_precision(W, hash_length, task)
        for W in (trained_weights, database[:unit_count], gaussian_weights)
    ]
    return precisions, trained_weights


def check_precisions(
    report: common.Report, hash_length: int, precisions: np.ndarray, is_mnist: bool
) -> None:
    """Print and check `precisions`, (seed, method)."""
    summaries = [
        f"{name} {values.mean():.1f} ({values.min():.1f} to {values.max():.1f})"
        for name, values in zip(METHOD_NAMES, precisions.T, strict=True)
    ]
    print(f"  k = {hash_length}:", ", ".join(summaries))
    trained, *controls = precisions.mean(axis=0)
    label, lead = "points above the better control", trained - max(controls)
    if is_mnist:
        expected, published = MANUAL_PRECISION[hash_length], PUBLISHED_PRECISION[hash_length]
        report.check_score("precision, %", trained, expected, 1, published)
        report.check_score(label, lead, MANUAL_LEAD[hash_length], 3)  # the control varies by seed
    else:
        report.check_range(label, lead, minimum=2)


def plot_results(
    W: Array, hash_lengths: list[int], mean_precisions: np.ndarray, is_mnist: bool
) -> Figure:
    figure, (filters_ax, precision_ax) = common.create_figure(2, width=4.8, height=4)
    plot.filters(W, columns=8, ax=filters_ax).set_title("The 40 units for k = 2")
    precision_ax.semilogx(hash_lengths, mean_precisions, "o-", base=2, label=METHOD_NAMES)
    if is_mnist:
        lengths, published = zip(*PUBLISHED_PRECISION.items(), strict=True)
        precision_ax.plot(lengths, published, "k+", ms=12, label="published")
    precision_ax.set_xticks(hash_lengths, map(str, hash_lengths))
    precision_ax.set(xlabel="active units, k", ylabel="mean average precision, %")
    precision_ax.legend(frameon=False)
    return figure


def main() -> int:
    parser = readout.create_parser(__doc__)
    data.add_dataset_arguments(parser)
    args = parser.parse_args()
    report = common.Report(__doc__, args.out)
    dataset = data.load_dataset(args)
    is_mnist = dataset.name == "mnist"
    hash_lengths = [2] if args.quick else list(PUBLISHED_PRECISION)
    queries_per_class = 10 if args.quick else 100

    start_time = time.perf_counter()
    precisions = np.zeros((args.seeds, len(hash_lengths), len(METHOD_NAMES)))
    weights_by_length = {}
    for seed, index in tqdm(list(np.ndindex(precisions.shape[:2])), desc="hashes", leave=False):
        task = split_queries(dataset, queries_per_class, seed)
        precisions[seed, index], W = evaluate_methods(task, hash_lengths[index], seed)
        weights_by_length[hash_lengths[index]] = W
    for index, hash_length in enumerate(hash_lengths):
        check_precisions(report, hash_length, precisions[:, index], is_mnist)
    print(f"  {(time.perf_counter() - start_time) / 60 / args.seeds:.1f} minutes per seed")

    figure = plot_results(weights_by_length[2], hash_lengths, precisions.mean(axis=0), is_mnist)
    report.save_figure(figure, f"biohash_{dataset.name}")
    return report.failure_count


if __name__ == "__main__":
    raise SystemExit(main())
