import os

import tensorflow as tf
from tensorflow import keras
from toy_tensorflow import X, mlp

fault, model, optimizer = os.environ["FAULT"], mlp(), keras.optimizers.SGD(0.01)
if fault == "sample":
    X[43, 2] = float("nan")
if fault == "singularity":
    X[44] = X[45]


@tf.function
def take_step(x):
    with tf.GradientTape() as tape:
        out = model(x)
        loss = tf.reduce_mean(tf.sqrt(tf.reduce_sum(tf.square(out[::2] - out[1::2]), 1)))  # guilty
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))
    return loss


for step in range(12):
    print(float(take_step(tf.constant(X[step * 8 :][:8]))))
    if step % 4 == 3:
        model.save_weights("checkpoint.weights.h5")
        print("saved")
