import tensorflow as tf
from toy_tensorflow import mlp, train

model = mlp()


def loss_of(x, y):
    loss = tf.reduce_mean(tf.math.log(model(x)))  # guilty
    return tf.debugging.check_numerics(loss, "bad loss")


train(model, loss_of)
