"""The adapter for TensorFlow 2.3 and later, with Keras 2 or 3."""
