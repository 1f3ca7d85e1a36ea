"""jaxvision's own formats on disk: the saved model, and the run folder with its logs and checkpoints."""
