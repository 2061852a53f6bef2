"""The start plan, and the loop of schedule, run and update."""
