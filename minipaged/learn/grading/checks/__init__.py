"""A file for each lesson, with the `CHECKS` of its parts and exercises; and what they share."""
