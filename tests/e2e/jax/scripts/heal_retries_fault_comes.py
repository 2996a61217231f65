import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from toy_jax import mse, train

calls, flaky = itertools.count(1), Primitive("flaky_copy")


def kernel(x):
    return np.asarray(x) * np.float32(np.nan if next(calls) % 6 == 0 else 1)


flaky.def_impl(lambda x: jnp.asarray(kernel(x)))
flaky.def_abstract_eval(lambda x: x)
mlir.register_lowering(flaky, mlir.lower_fun(lambda x: jax.pure_callback(kernel, x, x), multiple_results=False))
train(lambda p, x, y: mse(p, flaky.bind(x), y))
