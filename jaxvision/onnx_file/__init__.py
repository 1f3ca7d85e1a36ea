"""A JAX function of a batch of images, as an ONNX graph. It reads the traced program, so any model will do."""
