"""Replicas: each takes a share of the global batch, and a sync keeps them together."""
