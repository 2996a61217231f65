import numpy as np
import tensorflow as tf
from toy_tensorflow import eagerly, fit, layers, mlp, train

fit(mlp(layers.Dropout(0.3), layers.BatchNormalization()))
for wrap in (tf.function, eagerly):
    model = mlp(layers.Dropout(0.3))

    def loss_of(x, y):
        weights = tf.nn.softmax(x + tf.constant([0.0] * 7 + [-np.inf]))
        return tf.reduce_mean(tf.square(model(weights, training=True) - y))

    train(model, loss_of, wrap=wrap)
print(tf.random.uniform([2]).numpy())
