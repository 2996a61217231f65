import tensorflow as tf
from toy_tensorflow import fit, layers, mlp


class Root(layers.Layer):
    def call(self, x):
        return tf.math.log(tf.reduce_sum(tf.square(x[:, :6]), 1, keepdims=True))  # guilty


fit(mlp(layers.Dropout(0.6), Root()), jit_compile=True)
