"""A leaf: scores on benchmarks, such as ARC and BLiMP, and on the user's own quizzes."""
