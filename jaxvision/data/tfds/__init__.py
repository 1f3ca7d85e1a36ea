"""TensorFlow Datasets, without TensorFlow. Only `reader` runs in the process that trains."""
