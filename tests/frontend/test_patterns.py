"""Regular expressions and grammars keep their meaning when they are rewritten. Python's `re` is the reference."""

import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstlight.frontend.patterns import automata, conversions, regex_syntax
from firstlight.frontend.patterns.terms import UnsupportedError
from support.walks import Walker, special_token

TEXTS = ["".join(letters) for size in range(5) for letters in itertools.product("ab-", repeat=size)]
ATOMS = ["a", "b", "-", ".", "[ab]", "[^a]", r"\w", r"\W", "^", "$", r"\b", "(?<=a)", "(?<!b-)", "(?i:A)"]
PATTERNS = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: st.one_of(
        st.lists(inner, min_size=2, max_size=3).map("".join),
        st.lists(inner, min_size=2, max_size=2).map(lambda own: f"(?:{'|'.join(own)})"),
        st.builds(str.__mod__, st.sampled_from(["(%s)*", "(%s)+?", "(%s)?", "(%s){2,3}", "(?=%s)", "(?!%s)"]), inner),
    ),
    max_leaves=6,
)
PATCH = """start: begin_patch hunk+ end_patch
begin_patch: "*** Begin Patch" LF
end_patch: "*** End Patch" LF?
hunk: "*** Add File: " filename LF add_line+ | "*** Delete File: " filename LF  // a comment
filename: /(.+)/
add_line: "+" /(.*)/ LF -> line
%import common.LF
"""


@settings(max_examples=25)
@given(PATTERNS)
def test_a_pattern_is_found_in_the_same_texts(pattern):
    expected = [text for text in TEXTS if re.search(pattern, text)]
    assert [text for text in TEXTS if automata.matches(regex_syntax.searching(pattern), text)] == expected
    if expected:
        walker = Walker.of_schema({"type": "string", "pattern": pattern})
        assert [text for text in TEXTS if walker.accepts(f'"{text}"')] == expected


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\p{Lu}\p{Script=Greek}\P{L}$", "Éλ1", "éλ1"),
        (r"^\p{Extended_Pictographic}+$", "🙂", "a"),
        (r"^\ud83d\ude42\u{e9}\x41\/[\w-.][^]$", "🙂éA/-\n", "🙂éA/+\n"),
        (r"(?x) \A [[:alpha:]] {2} (?P<n> \d ) \Z  # comment", "ab1", "a_1"),
        ("(?m)^b$", "a\nb\nc", "ab"),
        ("^a{,2}}{$", "aa}{", "aaa}{"),
    ],
)
def test_other_dialects(pattern, good, bad):
    assert [automata.matches(regex_syntax.searching(pattern), text) for text in (good, bad)] == [True, False]


@pytest.mark.parametrize("pattern", ["(", "a)", "[a", "*", "[b-a]", "a{3,2}", "a\\"])
def test_a_malformed_pattern_is_reported_with_its_place(pattern):
    with pytest.raises(ValueError, match="column"):
        regex_syntax.parse(pattern)


@pytest.mark.parametrize("pattern", [r"(a)\1", "a*+", r"\p{Nonsense}", "(" * 2000 + ")" * 2000, "^(?!.*a.{12}$)"])
def test_what_no_grammar_can_say(pattern):
    with pytest.raises(UnsupportedError):
        automata.conjuncts(regex_syntax.searching(pattern))


def test_a_class_that_leaves_out_both_sides_of_the_surrogates():
    walker = Walker.of_schema({"type": "string", "pattern": r"^[\u{10000}-\u{10FFFF}]$"})
    assert [walker.accepts(f'"{text}"') for text in "🙂\ud7ff\ue000"] == [True, False, False]


def test_a_pattern_that_backtracks_for_ever_elsewhere():
    assert not automata.matches(regex_syntax.searching("^(a+)+$"), "a" * 200 + "!")


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', ["cats", "ss"], ["cat", "s"]),
        ('\ufeff# sums\r\nroot ::= start ("+" root)?\r\nstart ::= [0-9] | "(" root ")"\r\n', ["(1+2)+3"], ["(1"]),
        ('root ::= a-b A_b\n  | "\\u00e9\\x41" .\na-b ::= [\\-/\\]]\nA_b ::= "x"{ 2, 3 }', ["]xx", "éA\n"], ["-x"]),
        ('root ::= "[" ws (root ws ("," ws root ws)*)? "]"\nws ::= | " " | "\\n" [ ]{0,2}', ["[ [],\n []]"], ["[,]"]),
        ("root ::= <call> !</call>* <[258]>", ["<call>a<call></call>"], ["<call>a"]),
    ],
)
def test_gbnf(grammar, good, bad):
    walker = Walker(conversions.gbnf_as_lark(grammar, special_token))
    assert [text for text in good + bad if walker.accepts(text)] == good


@pytest.mark.parametrize(
    ("grammar", "depth", "good", "bad"),
    [
        (PATCH, None, "*** Begin Patch\n*** Add File: a/b\n+x\n+\n*** End Patch", "*** Begin Patch\n*** End Patch"),
        ('?start: INT [OP INT]~1..2\nOP: "+" | "x"i\n%import common.INT\n%ignore " "', None, "1 X 22+3", "1 2"),
        ('start: "a".."c" | "(" start ")"', 8, "(((b)))", "((b)"),
    ],
)
def test_lark_as_a_pattern(grammar, depth, good, bad):
    pattern, cut = conversions.lark_as_regex(grammar)
    assert [automata.matches(regex_syntax.parse(pattern), text) for text in (good, bad)] == [True, False]
    assert cut == depth
