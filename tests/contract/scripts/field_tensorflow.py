from types import SimpleNamespace

import tensorflow as tf
from field_task import DECAY, FIRST, RATE, X, Y, loss_of

ops = SimpleNamespace(sum=tf.reduce_sum, mean=tf.reduce_mean, isnan=tf.math.is_nan, log=tf.math.log)
vars(ops).update({name: getattr(tf, name) for name in ("matmul", "exp", "sigmoid", "sqrt", "where", "zeros_like")})
weights, average = [tf.Variable(each) for each in FIRST], [tf.Variable(each, trainable=False) for each in FIRST]
optimizer = tf.keras.optimizers.Adam(RATE)


@tf.function
def take_step(x, y):
    with tf.GradientTape() as tape:
        loss = loss_of(ops, weights, x, y)
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))


for step in range(6):
    take_step(tf.constant(X[step]), tf.constant(Y[step]))
    for kept, weight in zip(average, weights):
        kept.assign(DECAY * kept + 0.1 * weight)
    if step % 2:
        tf.train.Checkpoint(average=average).write("average")
        print("saved")
