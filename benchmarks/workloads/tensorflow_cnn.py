import sys

import numpy as np
import tensorflow as tf
import timing
from tensorflow import keras

tf.config.threading.set_inter_op_parallelism_threads(1)
tf.config.threading.set_intra_op_parallelism_threads(1)
if timing.WAY == "peer":
    tf.debugging.enable_check_numerics()
layers = keras.layers
stages = [(layers.Conv2D(32, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()) for _ in range(4)]
body = [layer for stage in stages for layer in stage]
model = keras.Sequential([keras.Input((32, 32, 3)), *body, layers.GlobalAveragePooling2D(), layers.Dense(10)])
model.compile(keras.optimizers.Adam(1e-4), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
turns = timing.Turns()
clock = keras.callbacks.LambdaCallback(on_batch_begin=lambda batch, logs: turns.goes_on() or sys.exit())
images, labels = np.random.rand(16, 32, 32, 3).astype("float32"), np.random.randint(10, size=16)
model.fit(tf.data.Dataset.from_tensors((images, labels)).repeat(1 << 20), verbose=0, callbacks=[clock])
