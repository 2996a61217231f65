import tensorflow as tf
from toy_tensorflow import X, Y, layers, mlp

with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():

    class Centre(layers.Layer):
        def call(self, x):
            mean = tf.reduce_mean(x, 0)  # guilty
            self.add_loss(tf.reduce_sum(tf.square(mean)))
            return x

    model = mlp(Centre())
    model.compile("sgd", "mse")
model.fit(tf.data.Dataset.from_tensor_slices((X[:17], Y[:17])).batch(8), verbose=0)
