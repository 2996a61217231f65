import tensorflow as tf
from toy_tensorflow import X


class Trainer(tf.Module):
    def __init__(self):
        self.weight = tf.Variable(1.0)

    @tf.function(input_signature=[tf.TensorSpec([8])])
    def step(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(self.weight * x + tf.random.normal([8])))
        self.weight.assign_sub(0.01 * tape.gradient(loss, self.weight))
        return loss


trainer = Trainer()
print(float(trainer.step(X[0])))
tf.saved_model.save(trainer, "saved")
print(b"whynan" in open("saved/saved_model.pb", "rb").read())
