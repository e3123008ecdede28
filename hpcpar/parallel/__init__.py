"""The three ways to split training. They do not import each other; `training.compose` joins them."""
