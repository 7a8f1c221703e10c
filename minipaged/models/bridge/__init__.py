"""Running a decoder that has no definition here on Transformers' own code."""
