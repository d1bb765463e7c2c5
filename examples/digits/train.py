"""Data-parallel training of a small network on handwritten digits, with mpi4py.

Each rank computes the gradient of its share of the images, and an all-reduce sums the shares.
So any number of ranks takes the same steps as one. The program knows nothing of trainit.
"""

import argparse
from pathlib import Path

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Labels = NDArray[np.int64]

PIXELS, HIDDEN, CLASSES = 64, 32, 10


def load(path: Path) -> tuple[Floats, Labels]:
    """Each row holds 64 pixels from 0 to 16, then the digit."""
    rows = np.loadtxt(path, delimiter=",", dtype=np.int64)
    return np.asarray(rows[:, :PIXELS] / 8 - 1), rows[:, PIXELS]


def forward(weights: list[Floats], images: Floats) -> tuple[Floats, Floats]:
    """The hidden layer, and each digit's probability."""
    hidden = np.tanh(images @ weights[0])
    scores = hidden @ weights[1]
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def gradients(weights: list[Floats], images: Floats, labels: Labels) -> list[Floats]:
    """Each layer's gradient and then the cross-entropy, summed over these images."""
    hidden, probabilities = forward(weights, images)
    loss = -np.log(probabilities[np.arange(len(labels)), labels]).sum()
    error = probabilities - np.eye(CLASSES)[labels]
    hidden_error = error @ weights[1].T * (1 - hidden**2)
    return [images.T @ hidden_error, hidden.T @ error, np.array([loss])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--learning-rate", type=float, default=0.5)
    args = parser.parse_args()

    world = MPI.COMM_WORLD
    images, labels = load(args.data / "train.csv")
    count = len(labels)
    images, labels = images[world.rank :: world.size], labels[world.rank :: world.size]
    print(f"rank {world.rank} of {world.size} has {len(labels)} images", flush=True)

    random = np.random.default_rng(seed=0)
    weights = [random.normal(0, 0.1, shape) for shape in [(PIXELS, HIDDEN), (HIDDEN, CLASSES)]]
    for epoch in range(args.epochs + 1):
        # One message a step carries both gradients and the loss.
        sums = np.concatenate([part.ravel() for part in gradients(weights, images, labels)])
        world.Allreduce(MPI.IN_PLACE, sums)
        *steps, loss = np.split(sums / count, np.cumsum([layer.size for layer in weights]))
        for layer, step in zip(weights, steps, strict=True):
            layer -= args.learning_rate * step.reshape(layer.shape)
        if epoch % 5 == 0 and world.rank == 0:
            print(f"epoch {epoch:2} loss {loss[0]:.6f}", flush=True)

    if world.rank == 0:
        images, labels = load(args.data / "test.csv")
        accuracy = (forward(weights, images)[1].argmax(axis=1) == labels).mean()
        print(f"test accuracy {accuracy:.1%}", flush=True)


if __name__ == "__main__":
    main()
