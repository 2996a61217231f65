import numpy as np
import tensorflow as tf
from tensorflow import keras
from toy_tensorflow import X, fit, layers

X[:] = np.abs(X)
X[20, 5] = -1


class Cell(layers.SimpleRNNCell):
    def call(self, x, states, training=None):
        root = tf.sqrt(x)  # guilty
        return super().call(root, states)


fit(keras.Sequential([keras.Input((8,)), layers.Reshape((8, 1)), layers.RNN(Cell(4)), layers.Dense(1)]))
