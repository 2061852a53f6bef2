"""Rewrites any JSON schema as one that llguidance can enforce, and says what was lost on the way."""
