"""The architectures: our own definitions, and a bridge to Transformers' code for the others."""
