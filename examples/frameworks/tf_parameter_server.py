"""Linear regression with ParameterServerStrategy. Only the chief's process ever returns."""

import tensorflow as tf


def main() -> None:
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if resolver.task_type in ("worker", "ps"):
        server = tf.distribute.Server(
            resolver.cluster_spec(), job_name=resolver.task_type, task_index=resolver.task_id
        )
        server.join()

    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        w = tf.Variable(tf.zeros([3, 1]))

    @tf.function
    def step() -> None:
        x = tf.random.normal([64, 3])
        y = x @ tf.constant([[1.0], [-2.0], [3.0]]) + 0.1 * tf.random.normal([64, 1])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(x @ w - y))
        w.assign_sub(0.1 * tape.gradient(loss, w))

    for _ in range(60):
        coordinator.schedule(step)
    coordinator.join()

    weights = " ".join(f"{weight:.5f}" for weight in w.numpy().flatten())
    print(f"chief, with variables on {w.device}: weights {weights}")


if __name__ == "__main__":
    main()
