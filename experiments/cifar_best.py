"""Three competitive layers on whitened input: the most accurate network here for CIFAR-10."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import hebbjax as hj
from experiments import cifar, common, patches, readout
from hebbjax import plot
from hebbjax.sklearn import HebbianPCA
from hebbjax.stages import MeanPool, flatten

UNIT_NORM = hj.constraints.unit_norm()
BATCH_SIZE = 500
EPOCH_COUNT = 5

# Maps (whitened patches, unit count, key) to weights.
type WeightFactory = Callable[[Array, int, Array], Array]
MANUAL_RESULT = readout.ManualResult(81.1, lead=-0.4, tolerance=0.7)
MANUAL_LEAD_OVER_GAUSSIAN = 1.8


class WinnerTakeAllHebb(hj.Rule):
    """Hebb's rule for only the unit whose output has the largest absolute value."""

    def terms(self, s: hj.Sample) -> hj.Terms:
        winner = jnp.argmax(jnp.abs(s.y))
        return hj.Terms(post=s.y[winner], rows=winner)


class LevelConfig(NamedTuple):
    """One level: patch whitening, a layer, rectification of both signs, and pooling.

    Attributes:
        patch_size: The height and width of a patch.
        padding: The reflect padding on each side of the input.
        component_count: The number of principal components that whitening keeps.
        eps: Added to each component's variance, as a fraction of their mean variance.
        unit_count: The number of units in the layer.
        threshold: The rectifier's threshold, in standard deviations of a random unit's output.
        pool: The pooling that produces the next level's input.
        readout_pool: Further pooling, after `pool`, that produces the head's input.
    """

    patch_size: int
    padding: int
    component_count: int
    eps: float
    unit_count: int
    threshold: float
    pool: MeanPool
    readout_pool: MeanPool


LEVELS = (
    LevelConfig(5, 2, 64, 0.1, 256, 1.0, MeanPool(4, 2), MeanPool(7, 4)),
    LevelConfig(1, 0, 128, 0.5, 512, 0.0, MeanPool(3, 2), MeanPool(3, 2)),
    LevelConfig(2, 0, 256, 0.5, 1024, 0.0, MeanPool(4, 1), MeanPool(1)),
)
QUICK_LEVELS = (LevelConfig(5, 2, 75, 3.0, 4, 0.0, MeanPool(4), MeanPool(1)),)


def sample_gaussian_weights(X: Array, unit_count: int, key: Array) -> Array:
    return UNIT_NORM(jax.random.normal(key, (unit_count, X.shape[1])))


def sample_patch_weights(X: Array, unit_count: int, key: Array) -> Array:
    return UNIT_NORM(X[:unit_count])


def train_weights(X: Array, unit_count: int, key: Array) -> Array:
    lr = optax.linear_schedule(100.0, 0, EPOCH_COUNT * math.ceil(len(X) / BATCH_SIZE))
    W = sample_gaussian_weights(X, unit_count, key)
    rule = WinnerTakeAllHebb()
    run = hj.train(
        rule, W, X, lr, batch_size=BATCH_SIZE, epochs=EPOCH_COUNT, key=key, constraint=UNIT_NORM
    )
    return run.W


WEIGHT_FACTORIES: dict[str, WeightFactory] = {
    "Hebbian units": train_weights,
    "sampled patches": sample_patch_weights,
    "Gaussian units": sample_gaussian_weights,
}


def fit_level(
    config: LevelConfig,
    lower_levels: hj.Stack,
    images: np.ndarray,
    make_weights: WeightFactory,
    seed: int,
) -> tuple[hj.Stack, Array]:
    """Fit a level to the outputs of `lower_levels`, and return its stack and its filters."""
    extractor = hj.Stack([lambda X: patches.extract_patches(X, config.patch_size, config.padding)])
    X = patches.sample_outputs(hj.Stack([lower_levels, extractor]), images, 100_000, seed)
    pca = HebbianPCA(config.component_count).fit(X)
    variances = pca.explained_variance_ + config.eps * pca.explained_variance_.mean()
    total_variance = np.sum(pca.explained_variance_ / variances)
    whitening_matrix = pca.components_.T / np.sqrt(variances * total_variance)

    def whiten_patches(X: Array | np.ndarray) -> Array:
        whitened = (X - pca.mean_) @ whitening_matrix
        return whitened * jax.lax.rsqrt(jnp.sum(whitened**2, axis=-1, keepdims=True) + 0.02)

    W = make_weights(whiten_patches(X), config.unit_count, jax.random.key(seed))
    threshold = config.threshold / np.sqrt(config.component_count)

    def compute_activations(X: Array) -> Array:
        U = X @ W.T
        pooled = [config.pool(jax.nn.relu(signed - threshold)) for signed in (U, -U)]
        return jnp.sqrt(jnp.concatenate(pooled, axis=-1))

    return hj.Stack([extractor, whiten_patches, compute_activations]), W @ pca.components_


def fit_network(
    configs: tuple[LevelConfig, ...], images: np.ndarray, make_weights: WeightFactory, seed: int
) -> tuple[hj.Stack, Array]:
    """Return a stack that concatenates all levels' outputs, and the first level's filters."""
    levels: list[hj.Stack] = []
    filters_by_level = []
    for config in configs:
        level, filters = fit_level(config, hj.Stack(levels), images, make_weights, seed)
        levels.append(level)
        filters_by_level.append(filters)

    def extract_features(X: Array) -> Array:
        features = []
        for config, level in zip(configs, levels, strict=True):
            X = level(X)
            features.append(flatten(jnp.sqrt(config.readout_pool(X**2))))
        return jnp.hstack(features)

    return hj.Stack([extract_features]), filters_by_level[0]


def main() -> int:
    args = cifar.create_parser(__doc__).parse_args()
    report = common.Report(__doc__, args.out)
    dataset = cifar.load_dataset(args)
    configs = QUICK_LEVELS if args.quick else LEVELS
    figure, axes = common.create_figure(3, width=3.6, height=4.1)

    def build_networks(seed: int) -> Iterator[readout.Network]:
        for ax, (name, make_weights) in zip(axes, WEIGHT_FACTORIES.items(), strict=True):
            stack, filters = fit_network(configs, dataset.train_images, make_weights, seed)
            plot.filters(filters[:100], (5, 5, 3), ax=ax).set_title(f"Level 1: {name}")
            yield readout.Network(name, [stack])

    accuracies = readout.compare_networks(dataset, build_networks, args.seeds, not args.quick)
    if args.quick:
        report.check_range("test accuracy, %", accuracies[0], minimum=50)
    else:
        label, lead = "points above Gaussian units", accuracies[0] - accuracies[2]
        report.check_score(label, lead, MANUAL_LEAD_OVER_GAUSSIAN, MANUAL_RESULT.tolerance)
    readout.check_accuracies(report, accuracies, None if args.quick else MANUAL_RESULT)
    report.save_figure(figure, "cifar_best")
    return report.failure_count


if __name__ == "__main__":
    raise SystemExit(main())
