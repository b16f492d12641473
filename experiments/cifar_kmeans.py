"""One layer of k-means on CIFAR-10 (Coates, Lee and Ng, 2011), against untrained controls."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array
from tqdm.auto import trange

import hebbjax as hj
from experiments import cifar, common, patches, readout
from hebbjax import plot
from hebbjax.stages import MeanPool, Triangle, flatten

PATCH_SIZE = 6
MANUAL_RESULT = readout.ManualResult(74.0, lead=2.4, tolerance=0.8, published=77.9)


def extract_normalized_patches(images: Array) -> Array:
    """Return patches, (image, height, width, 108), normalised for brightness and contrast."""
    X = patches.extract_patches(255 * images, PATCH_SIZE)
    X -= X.mean(axis=-1, keepdims=True)
    return X * jax.lax.rsqrt(jnp.mean(X**2, axis=-1, keepdims=True) + 10)


def build_feature_stack(preprocessing: hj.Stack, W: Array, map_size: int) -> hj.Stack:
    """Return the triangle encoding of patches, pooled over the quadrants of the feature map."""

    def compute_negative_distances(X: Array) -> Array:
        squared_norms = jnp.sum(X**2, axis=-1, keepdims=True)
        squared_distances = squared_norms - 2 * X @ W.T + jnp.sum(W**2, axis=1)
        return -jnp.sqrt(jnp.maximum(squared_distances, 0))

    pool = MeanPool(math.ceil(map_size / 2), map_size // 2)
    return hj.Stack([preprocessing, compute_negative_distances, Triangle(), pool, flatten])


def train_centroids(W: Array, X: Array) -> Array:
    # One call for each iteration of Lloyd's algorithm, since each must reset the cluster counts.
    for _ in trange(20, desc="k-means", leave=False):
        W = hj.train(hj.KMeans(), W, X, lr=1.0, batch_size=None).W
    return W


def main() -> int:
    parser = cifar.create_parser(__doc__)
    parser.add_argument("--units", type=int, default=1600, help="number of centroids")
    args = parser.parse_args()
    report = common.Report(__doc__, args.out)
    dataset = cifar.load_dataset(args)
    unit_count = 8 if args.quick else args.units
    map_size = dataset.train_images.shape[1] - PATCH_SIZE + 1
    figure, axes = common.create_figure(3, width=3.6, height=4.1)

    def build_networks(seed: int) -> Iterator[readout.Network]:
        extractor = hj.Stack([extract_normalized_patches])
        X = patches.sample_outputs(extractor, dataset.train_images, 400_000, seed)
        mean, whitening_matrix = hj.whitening(X, eps=0.1)
        preprocessing = hj.Stack([extractor, lambda X: (X - mean) @ whitening_matrix])
        X = (X - mean) @ whitening_matrix
        noise = jax.random.normal(jax.random.key(seed), (unit_count, X.shape[1]))
        gaussian_weights = X.std() * noise
        weights_by_name = {
            "k-means": train_centroids(0.1 * gaussian_weights, X),
            "sampled patches": X[:unit_count],
            "Gaussian units": gaussian_weights,
        }
        for ax, (name, W) in zip(axes, weights_by_name.items(), strict=True):
            plot.filters(W[:100], (PATCH_SIZE, PATCH_SIZE, 3), ax=ax).set_title(name)
            yield readout.Network(name, [build_feature_stack(preprocessing, W, map_size)])

    accuracies = readout.compare_networks(dataset, build_networks, args.seeds)
    readout.check_accuracies(report, accuracies, None if args.quick else MANUAL_RESULT)
    report.save_figure(figure, "cifar_kmeans")
    return report.failure_count


if __name__ == "__main__":
    raise SystemExit(main())
