"""Convolutional SoftHebb (Journé et al., 2023) on CIFAR-10, against its random initial weights."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

import hebbjax as hj
from experiments import cifar, common, readout
from hebbjax import plot
from hebbjax.stages import MaxPool, MeanPool, Standardise, Triangle, flatten

BATCH_SIZE = 10
MANUAL_RESULTS = {  # by block count
    1: readout.ManualResult(69.8, lead=5.8, tolerance=1.2, published=71.1),
    2: readout.ManualResult(75.7, lead=6.0, tolerance=1.2, published=77.7),
    3: readout.ManualResult(77.6, lead=4.1, tolerance=1.2, published=80.3),
}


class RectifiedSoftHebb(hj.SoftHebb):
    """SoftHebb on `relu(u - mean(u))`, as in the published two-block network."""

    def activity(self, u: Array, state: object) -> Array:
        return jax.nn.relu(u - u.mean())

    def terms(self, s: hj.Sample) -> hj.Terms:
        return super().terms(s._replace(u=s.y))


class BlockConfig(NamedTuple):
    """Standardisation, a convolution, the Triangle activation, and pooling with stride 2."""

    channel_count: int
    kernel_size: int
    rule: hj.Rule
    lr: float
    triangle_power: float
    pool: MaxPool | MeanPool


FIRST_BLOCK = BlockConfig(96, 5, hj.SoftHebb(1.0), 0.08, 0.7, MaxPool(4, 2, 1))
SECOND_BLOCK = BlockConfig(384, 3, hj.SoftHebb(0.65), 0.005, 1.4, MaxPool(4, 2, 1))
THIRD_BLOCK = BlockConfig(1536, 3, hj.SoftHebb(0.25), 0.01, 1.0, MeanPool(2))
MEAN_POOLED_FIRST_BLOCK = FIRST_BLOCK._replace(pool=MeanPool(4, 2, 1))
BLOCKS_BY_DEPTH = {
    1: [MEAN_POOLED_FIRST_BLOCK],
    2: [MEAN_POOLED_FIRST_BLOCK, SECOND_BLOCK._replace(rule=RectifiedSoftHebb(0.65))],
    3: [FIRST_BLOCK, SECOND_BLOCK, THIRD_BLOCK],
}


def initialize_network(blocks: list[BlockConfig], key: Array) -> hj.Stack:
    """Return an untrained stack. As published, each batch is standardised by its own statistics."""
    stages: list[object] = []
    input_channel_count = 3
    for block, block_key in zip(blocks, jax.random.split(key, len(blocks)), strict=True):
        rule = hj.Conv(block.rule, block.kernel_size, padding="REFLECT")
        example_input = np.zeros((1, block.kernel_size, block.kernel_size, input_channel_count))
        W = hj.initial_weights(rule, block_key, block.channel_count, example_input)
        stages += [
            Standardise(1e-5, memory=BATCH_SIZE),
            hj.Layer(rule, W, block.lr),
            Triangle(block.triangle_power),
            block.pool,
        ]
        input_channel_count = block.channel_count
    return hj.Stack([*stages, flatten])


def recompute_statistics(stack: hj.Stack, images: np.ndarray) -> hj.Stack:
    """Return `stack` with the same weights, and with standardisation fitted to `images`."""
    stages = []
    for stage in stack:
        if isinstance(stage, Standardise):
            stage = Standardise(stage.eps, memory=len(images))
        elif isinstance(stage, hj.Layer):
            stage = stage.replace(lr=0.0)
        stages.append(stage)
    return hj.Stack(stages).fit(images, batch_size=BATCH_SIZE, together=True)


def main() -> int:
    parser = cifar.create_parser(__doc__)
    parser.add_argument(
        "--blocks", type=int, choices=BLOCKS_BY_DEPTH, default=1, help="number of blocks"
    )
    parser.add_argument("--pytorch", action="store_true", help="check one block against PyTorch")
    args = parser.parse_args()
    if args.pytorch and args.blocks > 1:
        parser.error(f"--pytorch requires --blocks 1, not --blocks {args.blocks}.")
    report = common.Report(__doc__, args.out)
    dataset = cifar.load_dataset(args)
    images = dataset.train_images
    blocks = BLOCKS_BY_DEPTH[args.blocks]
    if args.quick:
        blocks = [block._replace(channel_count=block.channel_count // 12) for block in blocks]
    figure, (initial_ax, trained_ax) = common.create_figure(2, height=3.2)

    def build_networks(seed: int) -> Iterator[readout.Network]:
        init_key, shuffle_key = jax.random.split(jax.random.key(seed))
        initial_stack = initialize_network(blocks, init_key)
        trained_stack = initial_stack.fit(
            images, batch_size=BATCH_SIZE, key=shuffle_key, together=True, progress=True
        )
        for name, stack, ax in (
            ("SoftHebb", trained_stack, trained_ax),
            ("random weights", initial_stack, initial_ax),
        ):
            plot.filters(stack[1].W, (5, 5, 3), columns=12, ax=ax).set_title(f"Block 1: {name}")
            yield readout.Network(name, [recompute_statistics(stack, images[:1000])])
        if args.pytorch:
            from experiments import softhebb_pytorch

            pytorch_stack = softhebb_pytorch.train_and_compare(initial_stack, images, report)
            yield readout.Network("PyTorch", [pytorch_stack])

    accuracies = readout.compare_networks(dataset, build_networks, args.seeds)[:2]
    if args.quick:
        report.check_range("test accuracy, %", accuracies[0], minimum=50)
        report.check_range("points above random weights", accuracies[0] - accuracies[1], minimum=5)
    else:
        readout.check_accuracies(report, accuracies, MANUAL_RESULTS[args.blocks])
    report.save_figure(figure, f"cifar_softhebb_{args.blocks}")
    return report.failure_count


if __name__ == "__main__":
    raise SystemExit(main())
