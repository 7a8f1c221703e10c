"""What `pictures` and `diagrams` draw with."""
