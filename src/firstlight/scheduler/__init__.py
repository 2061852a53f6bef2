"""Which tokens run in which step, and which cache blocks hold them. Integers only."""
