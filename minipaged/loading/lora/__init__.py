"""One LoRA adapter, merged into the weights as they load."""
