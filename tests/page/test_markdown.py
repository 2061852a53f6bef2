"""The page's Markdown, run in the browser."""

import random
import re

import pytest

from support.browser import expect

pytestmark = pytest.mark.slow

# Gives the HTML of a text that came in pieces, without the attributes that every such element has.
RENDER = """async ([pieces, isOpen]) => {
    const {Markdown} = await import("./page/markdown.js");
    const markdown = new Markdown(document.createElement("div"));
    for (const piece of pieces) {
        markdown.append(piece);
        if (pieces.length > 1) markdown.show(true);
    }
    markdown.show(isOpen);
    for (const element of markdown.element.querySelectorAll("*")) {
        for (const name of ["dir", "tabindex", "target", "rel", "title"]) element.removeAttribute(name);
        if (element.localName === "pre") element.title = element.previousSibling.firstChild.textContent;
    }
    for (const wrapper of markdown.element.querySelectorAll("figure, div")) wrapper.replaceWith(wrapper.lastChild);
    return markdown.element.innerHTML;
}"""


def code(text, language=""):
    return f'<pre title="{language}"><code>{text}</code></pre>'


def items(*contents):
    return "".join(f"<li>{content if '<p>' in content else f'<p>{content}</p>'}</li>" for content in contents)


BLOCKS = {
    "# A #\n###### B\n####### C\n#d": "<h1>A</h1><h6>B</h6><p>####### C\n#d</p>",
    "A\n===\nB\n---\n\n* * *": "<h1>A</h1><h2>B</h2><hr>",
    "a\r\nb\r\n\r\n- c\r\n": f"<p>a\nb</p><ul>{items('c')}</ul>",
    "3. a\n\n4. b\n   - c\n\t- d": f'<ol start="3">{items("a", "<p>b</p><ul>" + items("c", "d") + "</ul>")}</ol>',
    "1. a\n  - b\n2. c\nd": '<ol start="1">' + items(f"<p>a</p><ul>{items('b')}</ul>", "c\nd") + "</ol>",
    "Steps:\n- [ ] a\n- [x] b\n\nend": f"<p>Steps:</p><ul>{items('☐ a', '☑ b')}</ul><p>end</p>",
    "It was in\n1984. Then": "<p>It was in\n1984. Then</p>",
    "> a\nb\n>\n> > c\n\nd": "<blockquote><p>a\nb</p><blockquote><p>c</p></blockquote></blockquote><p>d</p>",
    "```py\n# *a*\n\n\tb\n```\nc": code("# *a*\n\n\tb", "py") + "<p>c</p>",
    "````md\n```\na\n```\n````": code("```\na\n```", "md"),
    "~~~\nnever closed": code("never closed"),
    "- a\n  ```\n  b\n\n    c\n  ```": "<ul>" + items("<p>a</p>" + code("b\n\n  c")) + "</ul>",
    "a\n\n    b\n\n    c\n\nd": "<p>a</p>" + code("b\n\nc") + "<p>d</p>",
    "See:\n| a | b |\n|:-:|--:|\n| `x\\|y` | **z** | more |\nafter": (
        '<p>See:</p><table><thead><tr><th class="center">a</th><th class="right">b</th></tr></thead><tbody><tr>'
        '<td class="center"><code>x|y</code></td><td class="right"><strong>z</strong></td><td>more</td></tr></tbody>'
        "</table><p>after</p>"
    ),
    "| no table |": "<p>| no table |</p>",
    "42": "<p>42</p>",
}
INLINE = {
    "*a* __b__ ***c*** ~~d~~": "<em>a</em> <strong>b</strong> <em><strong>c</strong></em> <del>d</del>",
    "*a**b**c* **d *e***": "<em>a<strong>b</strong>c</em> <strong>d <em>e</em></strong>",
    "$5 or **$10**, *$A* and `$B`": "$5 or <strong>$10</strong>, <em>$A</em> and <code>$B</code>",
    "**注意：**你好": "<strong>注意：</strong>你好",
    "`` a`b `` `*c*` \\*d\\*": "<code>a`b</code> <code>*c*</code> *d*",
    '[*a*](https://x.example/b_(c) "t")': '<a href="https://x.example/b_(c)"><em>a</em></a>',
    "(https://x.example/a_b_c).": '(<a href="https://x.example/a_b_c">https://x.example/a_b_c</a>).',
    "[https://x.example](<https://y.example>)": '<a href="https://y.example">https://x.example</a>',
    "<mailto:a@x.example>": '<a href="mailto:a@x.example">mailto:a@x.example</a>',
    '[a](https://x.example/"onclick=b)': '<a href="https://x.example/&quot;onclick=b">a</a>',
}
UNCHANGED = [
    "snake_case_name, 2 * 3 * 4, 2*3*4, ~5 to ~6, ____ and **open",
    "a ` b, x[0](y) and C:\\Users",
    "\\(a_1 * b_2\\), \\[ \\{x\\} \\] and $$ *a* $$",
    "$\\{1, 2\\}$, $|a|*|b|*|c|$ and $(x)_i + {y}_{j}$",
    "[a](JavaScript:x) [b](//x.example) [c](vbscript:x) [d](file:///x) [e](java\tscript:x)",
]
UNFINISHED = {
    "a **bo": "<p>a <strong>bo</strong></p>",
    "a **bold*": "<p>a <strong>bold</strong></p>",
    "a **": "<p>a </p>",
    "a `co": "<p>a <code>co</code></p>",
    "a [name](https://x.exam": "<p>a name</p>",
    "a\n-": "<p>a</p>",
    "- a\n\n2": f"<ul>{items('a')}</ul>",
    "```\na\n``": code("a"),
    "| a | b |\n|--": "<table><thead><tr><th>a</th><th>b</th></tr></thead><tbody></tbody></table>",
    "**open\n\nb": "<p>**open</p><p>b</p>",
}
PARTS = [*"\n\n\n\n  \t*_`[]|>#-=\\a", "\n\n", "**", "```", "- ", "1. ", "> ", "    ", "|-|", "word"]
PARTS += ["](https://x.example)"]
# Each is repeated to half a million characters, alone and then followed by as much of its partner.
ODD = [("*a ", "a* "), ("**a ", "a_ "), ("[", "]"), ("[](", ")"), ('[a](b "', " "), ("> ", "\n"), ("- ", "a")]
ODD += [("\\(", "$"), ("`a``", "`"), (" ", "#"), ("|a", "\n|-"), ("https://a", ")"), ("<https://", ".")]
ODD += [("- a\n  ", "\t"), ("# ", " #"), ("$a ", " $")]


@pytest.fixture
def page(visit, actor):
    chat = visit(actor.url)
    expect(chat.box).to_be_visible()
    return chat.page


def test_finished_markdown_whole_and_a_character_at_a_time(page):
    inline = INLINE | {text: text for text in UNCHANGED}
    cases = BLOCKS | {text: f"<p>{html}</p>" for text, html in inline.items()}
    assert {text: page.evaluate(RENDER, [[text], False]) for text in cases} == cases
    assert {text: page.evaluate(RENDER, [list(text), False]) for text in cases} == cases


def test_unfinished_markdown_shows_no_stray_marks(page):
    assert {text: page.evaluate(RENDER, [[text], True]) for text in UNFINISHED} == UNFINISHED


def test_any_text_ends_the_same_however_it_was_cut_and_keeps_its_words(page):
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(PARTS, k=80))
        whole = page.evaluate(RENDER, [[text], False])
        assert page.evaluate(RENDER, [list(text), False]) == whole, text
        assert re.sub('href="[^"]*"', "", whole).count("word") == text.count("word"), text


def test_a_long_reply_is_not_read_again_from_its_start(page):
    counting = """async (paragraph) => {
        const {Markdown} = await import("./page/markdown.js");
        const [markdown, split] = [new Markdown(document.createElement("div")), String.prototype.split];
        let longest = 0;
        String.prototype.split = function (...rest) {
            longest = Math.max(longest, this.length);
            return split.apply(this, rest);
        };
        for (let count = 0; count < 2000; count++) { markdown.append(paragraph); markdown.show(true) }
        String.prototype.split = split;
        return [longest, markdown.element.children.length];
    }"""
    paragraph = "Some *words*.\n\n- a\n- b\n\n"
    longest, blocks = page.evaluate(counting, paragraph)
    assert len(paragraph) <= longest <= 2 * len(paragraph)
    assert blocks == 4000


@pytest.mark.parametrize(("first", "second"), ODD)
def test_odd_text_of_a_million_characters_ends_and_stays_shallow(page, first, second):
    """Work that grew with the square of the length would take hours."""
    deepest = """async ([first, second]) => {
        const {parseBlocks} = await import("./page/blocks.js");
        const depth = (tree) => 1 + (tree.children ?? []).reduce((most, child) => Math.max(most, depth(child)), 0);
        const [start, end] = [first, second].map((part) => part.repeat(500_000 / part.length));
        const texts = [`${start}a`, `${start}${end}a`];
        const children = texts.flatMap((text) => [true, false].flatMap((isOpen) => parseBlocks(text, isOpen).trees));
        return depth({children});
    }"""
    assert 2 < page.evaluate(deepest, [first, second]) < 120


def test_an_endless_word_is_broken_up_except_in_code(page):
    word = "ب" * 2047 + "🙂" * 2
    assert page.evaluate(RENDER, [[f"{word}\n```\n{word}"], False]) == f"<p>{word[:-1]} 🙂</p>" + code(word)
    accents = "\u0301" * 2048
    assert page.evaluate(RENDER, [[f"```\n{accents * 2}"], False]) == code(f"{accents} {accents}")


def test_a_selection_outlasts_the_text_that_follows(page):
    selecting = """async () => {
        const {Markdown} = await import("./page/markdown.js");
        const markdown = new Markdown(document.getElementById("turns"));
        const add = (text) => { markdown.append(text); markdown.show(true) };
        add("```\\nchosen");
        const text = markdown.element.querySelector("code").firstChild;
        getSelection().setBaseAndExtent(text, 0, text, 6);
        add(" and more\\n```\\n\\nafter");
        return String(getSelection());
    }"""
    assert page.evaluate(selecting) == "chosen"
