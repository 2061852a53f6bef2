"""Regular expressions and grammars in the notations that clients write, made into those that llguidance takes.

`regex_syntax` and `ebnf` parse them into trees of `terms`. `automata` takes out anchors and look-around, which leaves a
plain term, and `terms.spelled` writes that as a regex. `conversions` and `json_strings` build on those.
"""
