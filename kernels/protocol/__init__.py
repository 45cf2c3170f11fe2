"""The Op's protocol: what an operator declares, and how level 1 checks, allocates and launches it."""
