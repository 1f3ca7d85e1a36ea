"""Key tables, checkpoint readers and writers: arrays in, arrays out."""
