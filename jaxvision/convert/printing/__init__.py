"""Prints a program as Flax source: calls become units, units become lines, and like units share a class."""
