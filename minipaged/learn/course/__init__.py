"""Reading the lessons: their cells, what those build, and a learner's answers in them."""
