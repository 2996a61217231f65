"""The adapter for JAX: any training step under `jax.jit` or `jax.pmap`."""
