"""Configuration and recipes, optimisers, the step, the loop and checkpoints."""
