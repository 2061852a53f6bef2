"""Rewrites any JSON schema as one that llguidance can enforce, and says what was lost on the way.

`lowering.lower` is the way in. Its steps are:

1. `keywords` checks each schema and puts it in one spelling. `document` resolves references and collects the notes.
2. `unions` multiplies `allOf`, `anyOf` and `oneOf` out into a list of `cases`, of which a value has to fit one.
3. `negation` replaces each schema that a case must not fit with the ways of failing it.
4. `scalars` and `containers` write each type that a case allows as a form: a schema in llguidance's subset.

`lark_rules.json_rule` then makes the result into a grammar.
"""
