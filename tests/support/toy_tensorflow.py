# A small task that scripts import, or that goes before a script given as text.
import numpy as np
import tensorflow as tf
from tensorflow import keras

layers, rng = keras.layers, np.random.RandomState(0)
getattr(keras.utils, "set_random_seed", tf.random.set_seed)(0)
IS_OLD = tf.__version__.startswith("2.3")
XLA = {"experimental_compile" if IS_OLD else "jit_compile": True}
X = rng.normal(size=(128, 8)).astype("float32")
Y = X[:, :1] + 2


class Log(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        print(batch, repr(float(logs["loss"])))


def mlp(*middle):
    return keras.Sequential([keras.Input((8,)), layers.Dense(16, "tanh"), *middle, layers.Dense(1)])


def fit(model, optimizer=None, rows=128, **options):
    model.compile(optimizer or keras.optimizers.Adam(1e-2), "mse", **options)
    model.fit(X[:rows], Y[:rows], batch_size=8, shuffle=False, verbose=0, callbacks=[Log()])


def train(model, loss_of, optimizer=None, wrap=tf.function, steps=16):
    optimizer = optimizer or keras.optimizers.Adam(1e-2)

    def take_step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(x, y)
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))
        return loss

    take_step = wrap(take_step)
    for step in range(steps):
        rows = slice(step % 16 * 8, step % 16 * 8 + 8)
        print(step, repr(float(take_step(tf.constant(X[rows]), tf.constant(Y[rows])))))


def eagerly(function):
    return function
