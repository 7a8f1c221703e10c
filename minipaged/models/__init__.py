"""Our own definitions of each architecture, and the loading of their checkpoints."""
