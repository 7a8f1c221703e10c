"""A file of prompts in, a file of results out, in constant memory and safe to kill."""
