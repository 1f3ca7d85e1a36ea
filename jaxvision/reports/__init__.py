"""Tables, plots and progress, drawn from plain values."""
