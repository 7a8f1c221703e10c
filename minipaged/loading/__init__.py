"""From a name to tensors: where the files are, which to read, and what they hold."""
