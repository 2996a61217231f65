import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
from toy_jax import mse, train


@jax.pmap
def mapped(x):
    return x


class Codec:
    encode = pickle.dumps


for each in (jax.jit, jax.pmap, jax.jit(mse), mapped, np.save, np.load, jnp.save, pickle.dump):
    for way in (lambda each: pickle.loads(Codec().encode(each)), copy.copy, copy.deepcopy):
        try:
            print(way(each) is each)
        except Exception as error:
            print(type(error))
train(mse, steps=1)
