"""Linear regression on a batch that is sharded over every process, as written for Kubeflow."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


@jax.jit
def step(w: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return w - 0.1 * jax.grad(lambda w: jnp.mean((x @ w - y) ** 2))(w)


def main() -> None:
    jax.distributed.initialize(
        num_processes=int(os.environ["JAX_NUM_PROCESSES"]),
        process_id=int(os.environ["JAX_PROCESS_ID"]),
    )
    rank, size = jax.process_index(), jax.process_count()
    random = np.random.default_rng(rank)
    x = random.normal(size=(64, 3))
    y = x @ np.array([1.0, -2.0, 3.0]) + 0.1 * random.normal(size=64)

    by_batch = NamedSharding(Mesh(jax.devices(), "batch"), PartitionSpec("batch"))
    batch = [jax.make_array_from_process_local_data(by_batch, part) for part in (x, y)]
    w = jnp.zeros(3)
    for _ in range(40):
        w = step(w, *batch).block_until_ready()

    weights = " ".join(f"{weight:.5f}" for weight in np.asarray(w))
    print(f"rank {rank} of {size}: weights {weights}")


if __name__ == "__main__":
    main()
