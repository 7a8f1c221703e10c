"""Which block holds which tokens. Only integers here: the tensors belong to the back end."""
