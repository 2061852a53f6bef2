"""Regular expressions and grammars in the notations that clients write, made into those that llguidance takes."""
