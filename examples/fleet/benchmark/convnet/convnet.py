"""The model. It is a package of its own, to stand in for a TensorFlow wheel under test."""

from typing import Any

import tensorflow.compat.v1 as tf

CLASSES = 10


def loss(batch_size: int) -> Any:
    """The loss of a small convolutional network on a batch of synthetic images."""
    images = tf.random.normal([batch_size, 32, 32, 3])
    labels = tf.random.uniform([batch_size], maxval=CLASSES, dtype=tf.int32)
    with tf.variable_scope("convnet", reuse=tf.AUTO_REUSE):
        features = images
        for layer, (inputs, outputs) in enumerate([(3, 16), (16, 32)]):
            kernel = tf.get_variable(f"kernel{layer}", [3, 3, inputs, outputs])
            features = tf.nn.relu(tf.nn.conv2d(features, kernel, strides=2, padding="SAME"))
        logits = tf.reduce_mean(features, [1, 2]) @ tf.get_variable("dense", [32, CLASSES])
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    return tf.reduce_mean(losses)
