"""Speculation with a draft model or an MTP layer: who guesses the next tokens, and how many."""
