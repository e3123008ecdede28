"""Plain `nn.Module`s that know nothing of ranks."""
