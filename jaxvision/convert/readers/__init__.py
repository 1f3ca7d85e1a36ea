"""From a name or a file to named arrays."""
