"""Linear regression with MultiWorkerMirroredStrategy, which reads TF_CONFIG."""

import tensorflow as tf


def main() -> None:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    rank, size = strategy.cluster_resolver.task_id, strategy.num_replicas_in_sync
    tf.random.set_seed(rank)
    x = tf.random.normal([64, 3])
    y = x @ tf.constant([[1.0], [-2.0], [3.0]]) + 0.1 * tf.random.normal([64, 1])

    with strategy.scope():
        w = tf.Variable(tf.zeros([3, 1]), aggregation=tf.VariableAggregation.MEAN)

    def step() -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(x @ w - y))
        w.assign_sub(0.1 * tape.gradient(loss, w))

    train = tf.function(lambda: strategy.run(step))
    for _ in range(40):
        train()

    weights = " ".join(f"{weight:.5f}" for weight in w.numpy().flatten())
    print(f"rank {rank} of {size}: weights {weights}")


if __name__ == "__main__":
    main()
