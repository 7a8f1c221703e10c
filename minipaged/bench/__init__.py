"""Throughput and memory, side by side with other systems."""
