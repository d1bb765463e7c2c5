"""Each of two hosts adds its number, through whatever TF_CONFIG describes."""

import json
import os
import time

import tensorflow as tf

print("imported TensorFlow", flush=True)
config = json.loads(os.environ["TF_CONFIG"])
number = int(os.environ["SM_CURRENT_HOST"].removeprefix("algo-"))
if "ps" in config["cluster"]:
    tf.compat.v1.disable_eager_execution()
    task = config["task"]
    server = tf.distribute.Server(config["cluster"], task["type"], task["index"])
    # Each host fills a queue on the other's server, and empties the one on its own.
    queues = []
    for index in range(2):
        with tf.device(f"/job:ps/task:{index}"):
            queues.append(tf.queue.FIFOQueue(1, tf.int32, shared_name=f"inbox{index}"))
    only_servers = tf.compat.v1.ConfigProto(device_filters=["/job:ps", f"/job:{task['type']}"])
    with tf.compat.v1.Session(server.target, config=only_servers) as session:
        session.run(queues[2 - number].enqueue(number))
        if task["type"] == "master":
            # The worker's script ends meanwhile, and its server has to outlive it.
            time.sleep(3)
            assert session.run(queues[1].size()) in (0, 1)
        total = number + session.run(queues[number - 1].dequeue())
else:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    total = strategy.reduce("SUM", strategy.run(lambda: tf.constant(number)), axis=None)
print("sum", int(total))
