import tensorflow as tf
from tensorflow import keras
from toy_tensorflow import layers, train

model = keras.Sequential([keras.Input((8,)), layers.Dense(1)])
train(model, lambda x, y: tf.reduce_mean(tf.square(model(x * 10) - y)), keras.optimizers.SGD(0.05), steps=99)
