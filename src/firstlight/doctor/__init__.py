"""Explains failed starts from their logs, and examines machines before anything fails."""
