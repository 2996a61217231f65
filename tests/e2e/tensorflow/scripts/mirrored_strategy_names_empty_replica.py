import tensorflow as tf

# Before the toy task seeds TensorFlow, which fixes its devices.
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

from toy_tensorflow import X, Y, layers, mlp  # noqa: E402

with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():

    class Centre(layers.Layer):
        def call(self, x):
            mean = tf.reduce_mean(x, 0)  # guilty
            self.add_loss(tf.reduce_sum(tf.square(mean)))
            return x

    model = mlp(Centre())
    model.compile("sgd", "mse")
model.fit(tf.data.Dataset.from_tensor_slices((X[:17], Y[:17])).batch(8), verbose=0)
