"""What the tests share: a user's own code, the one-process oracle, and ways to start ranks and commands."""
