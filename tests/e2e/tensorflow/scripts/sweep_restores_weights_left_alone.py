import gc
import pickle
import weakref

import numpy as np
import tensorflow as tf
from toy_tensorflow import X, eagerly, mlp, train


def trial(name, wrap):
    model = mlp()
    best = model.get_weights()
    train(model, lambda x, y: tf.reduce_mean(tf.square(model(x) - y)), wrap=wrap, steps=4)
    model.save_weights(f"{name}.weights.h5")  # no checkpoint to lose
    model.set_weights(best)
    model.save_weights(f"{name}.weights.h5")
    return weakref.ref(model.weights[0].handle)


X[9, 0] = np.nan
handles = [trial(1, eagerly), trial(2, tf.function), trial(3, eagerly)][::2]
gc.collect()
print([each() is None for each in handles], pickle.loads(pickle.dumps(tf.saved_model.save)).__name__)
