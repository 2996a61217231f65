import os

import tensorflow as tf
from toy_tensorflow import Y, mlp, train

IS_LEFT_ALONE = os.environ["CODE"] == "unconverted"
Y[:] = abs(Y)
Y[20] = -1
model = mlp()


# fmt: off
@tf.autograph.experimental.do_not_convert
def left_alone(y):
    root = 0.0 + \
        y
    return tf.sqrt(root)  # unconverted


def loss_of(x, y):
    guess = 1.0 + \
        0.5 * \
        model(x)

    def root(y):
        size = 0.0 + \
            y
        return tf.sqrt(size)  # converted

    return tf.reduce_mean(tf.square(guess - (left_alone if IS_LEFT_ALONE else root)(y)))
# fmt: on


train(model, loss_of)
