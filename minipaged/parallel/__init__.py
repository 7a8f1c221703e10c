"""Tensor parallelism: each rank holds some heads and part of each MLP. Rank 0 alone schedules."""
