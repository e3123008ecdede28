"""From a validated experiment to running ranks: scripts, submission and the supervisor."""
