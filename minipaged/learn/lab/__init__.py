"""What the lessons' experiments use."""
