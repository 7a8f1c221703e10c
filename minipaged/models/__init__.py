"""Our own definitions of two architectures, a way to run the others, and their loading."""
