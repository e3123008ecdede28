"""Spatial parallelism: each rank holds one tile of every feature map."""
