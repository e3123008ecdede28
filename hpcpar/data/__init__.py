"""Where samples come from, and the order they come in."""
