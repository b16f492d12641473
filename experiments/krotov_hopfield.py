"""Krotov and Hopfield's unsupervised features on MNIST, against untrained controls."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import hebbjax as hj
from experiments import common, data, readout
from hebbjax import plot
from hebbjax.stages import flatten

BATCH_SIZE = 100

MANUAL_RESULT = readout.ManualResult(98.14, lead=0.45, tolerance=0.25, published=98.5)


def train_weights(rule: hj.Rule, W: Array, X: np.ndarray, epoch_count: int, key: Array) -> Array:
    steps_per_epoch = math.ceil(len(X) / BATCH_SIZE)
    epoch_schedule = optax.linear_schedule(0.04, 0, epoch_count)

    def get_lr(step: Array) -> Array:
        return epoch_schedule(step // steps_per_epoch)

    run = hj.train(
        rule, W, X, get_lr, batch_size=BATCH_SIZE, epochs=epoch_count, key=key, progress=True
    )
    return run.W


def build_feature_stack(W: Array, power: float) -> hj.Stack:
    """Return a stack that raises the rectified cosine of an image and each row of W to `power`."""
    normalize_rows = hj.constraints.unit_norm()
    W = normalize_rows(W)

    def compute_features(X: Array) -> Array:
        # The factor of 1000 prevents underflow in half precision.
        return 1000 * jnp.maximum(normalize_rows(X) @ W.T, 0) ** power

    return hj.Stack([flatten, compute_features])


def main() -> int:
    parser = readout.create_parser(__doc__)
    data.add_dataset_arguments(parser)
    parser.add_argument("--units", type=int, default=2000, help="number of hidden units")
    parser.add_argument("--epochs", type=int, default=200, help="number of Hebbian epochs")
    parser.add_argument("--p", type=float, default=3, help="order of the weights' Lebesgue norm")
    parser.add_argument("--k", type=int, default=7, help="rank of the anti-Hebbian unit")
    args = parser.parse_args()
    report = common.Report(__doc__, args.out)
    dataset = data.load_noisy_digits(channel_count=1) if args.quick else data.load_dataset(args)
    X = dataset.train_images.reshape(len(dataset.train_images), -1)
    rule = hj.KrotovHopfield(args.p, 2 if args.quick else args.k)
    unit_count = 20 if args.quick else args.units
    powers = [1] if args.quick else [1, 2, 4, 6]
    figure, (ax,) = common.create_figure(1, width=9, height=4.8)

    def build_networks(seed: int) -> Iterator[readout.Network]:
        init_key, shuffle_key = jax.random.split(jax.random.key(seed))
        gaussian_weights = hj.initial_weights(rule, init_key, unit_count, X)
        trained_weights = train_weights(rule, gaussian_weights, X, args.epochs, shuffle_key)
        plot.filters(trained_weights[:128], columns=16, ax=ax)
        ax.set_title(f"Some of the {unit_count} units")
        sampled_images = hj.initial_weights(hj.Competitive(), init_key, unit_count, X)
        weights_by_name = {
            "Krotov-Hopfield": trained_weights,
            "sampled images": sampled_images - X.mean(axis=0),
            "Gaussian units": gaussian_weights,
        }
        for name, W in weights_by_name.items():
            yield readout.Network(name, [build_feature_stack(W, power) for power in powers])

    accuracies = readout.compare_networks(dataset, build_networks, args.seeds)
    if dataset.name == "mnist":
        readout.check_accuracies(report, accuracies, MANUAL_RESULT)
    else:
        lead = accuracies[0] - max(accuracies[1:])
        report.check_range("points above the better control", lead, minimum=2 if args.quick else 0)
    report.save_figure(figure, f"krotov_hopfield_{dataset.name}")
    return report.failure_count


if __name__ == "__main__":
    raise SystemExit(main())
