"""Pipeline parallelism: each stage holds consecutive layers of the model."""
