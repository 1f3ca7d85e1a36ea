"""A ported model: a program that is plain data, the words that it may use, and the Linen module that runs it."""
