"""Structured output: schemas, patterns and grammars, enforced by llguidance in the sandbox."""
