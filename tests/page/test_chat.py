"""The chat page at work, against real servers."""

import re
from contextlib import ExitStack

import pytest

from firstlight.config.chatting import STEADY
from support.browser import PHONE, expect, held_after, obedient
from support.scripted import scripted
from support.servers import wait_until

pytestmark = pytest.mark.slow

HTML = [
    "<script>alert(1)</script>",
    '<img src=x onerror="alert(2)">',
    "<svg onload=alert(3)><iframe srcdoc='<script>alert(4)</script>'></iframe>",
    "</div></article><h1>big</h1><style>body{display:none}</style><!-- hidden -->",
    '<a href="javascript:alert(5)">click</a> &lt;b&gt; &amp; &#60;',
    "[click](javascript:alert(6)) ![x](data:text/html,hi) [near](/about)",
]
WIDE = f"{'x' * 200}\n\n```\n{'code ' * 60}\n```\n\n{'|column' * 20}|\n{'|-' * 20}|\n\nhttps://a.example/{'b' * 200}"


def user(text):
    return {"role": "user", "content": text}


def test_a_conversation_carries_its_history_and_shows_its_speed(visit, actor):
    chat = visit(actor.url)
    actor.say("**Hi** 龘🙂")
    chat.ask("One")
    assert chat.answer.inner_html() == '<p dir="auto"><strong>Hi</strong> 龘🙂</p>'
    speed, count = re.match(r"([\d.]+) tokens/s · (\d+) tokens", chat.turn.locator(".speed").inner_text()).groups()
    assert float(speed) > 0
    assert int(count) == len(actor.script)
    expect(chat.note).to_be_hidden()
    chat.ask("Two")
    assert chat.sent[-1]["messages"] == [user("One"), {"role": "assistant", "content": "**Hi** 龘🙂"}, user("Two")]
    chat.button("New chat").click()
    chat.ask("Three")
    assert chat.sent[-1]["messages"] == [user("Three")]
    expect(chat.page.locator("article")).to_have_count(1)
    expect(chat.page.locator("#plan")).to_contain_text("2,048 tokens")
    for absent in (chat.button("Add pictures"), chat.page.get_by_label("Model", exact=True)):
        expect(absent).to_be_hidden()


def test_the_speed_leaves_out_the_wait_for_the_first_token(visit, actor):
    chat = visit(actor.url)
    expect(chat.box).to_be_visible()
    timing = """async (arrivals) => {
        const {Turn} = await import("./page/turn.js");
        performance.now = () => 0;
        const turn = new Turn({text: "", pictures: []});
        for (const [time, tokens] of arrivals) {
            performance.now = () => time;
            turn.receive({choices: [], usage: {completion_tokens: tokens}});
        }
        turn.show(false);
        delete performance.now;
        return turn.element.querySelector(".speed").textContent;
    }"""
    steady, at_once = [[3000, 1], [4000, 21], [5000, 51], [9000, 51]], [[499, 1], [500, 10]]
    assert chat.page.evaluate(timing, steady) == "25.0 tokens/s · 51 tokens · first after 3.00 s"
    assert chat.page.evaluate(timing, at_once) == "20.0 tokens/s · 10 tokens · first after 0.50 s"


def test_html_from_the_model_or_the_user_stays_text(visit, actor):
    text = "\n\n".join(HTML)
    actor.say(f"<think>\n{text}\n</think>\n\n{text}\n\n```<b onclick=x>\n{HTML[0]}\n```")
    chat = visit(actor.url)
    chat.ask(text)
    assert chat.turn.locator(".question").text_content() == text
    assert chat.turn.locator(".thoughts > p").all_text_contents() == HTML
    assert chat.answer.locator("p").all_text_contents() == HTML
    assert chat.answer.locator("figcaption span, code").all_text_contents() == ["<b onclick=x>", HTML[0]]
    tags = chat.turn.locator(".question *, .markdown *").evaluate_all("all => all.map(item => item.localName)")
    assert set(tags) == {"p", "figure", "figcaption", "span", "button", "pre", "code"}


def test_html_in_a_name_or_an_error_stays_text(visit, tiny):
    template = "{{ raise_exception('<b>no</b>') }}"
    with scripted(tiny, served_model_name=HTML[1], chat_template=template) as server:
        chat = visit(server.url)
        chat.ask()
        assert chat.page.locator("#model-name").text_content() == HTML[1]
        expect(chat.note).to_contain_text("<b>no</b>")


def test_the_browser_itself_refuses_to_make_html(visit, actor):
    chat = visit(actor.url)
    expect(chat.box).to_be_visible()
    attempt = "() => { try { document.body.innerHTML = '<b>x</b>' } catch (error) { return error.name } }"
    assert chat.page.evaluate(attempt) == "TypeError"
    chat.faults.clear()


def test_a_remote_picture_is_a_link_and_is_not_fetched(visit, actor):
    actor.say("![a cat](https://cats.example/cat.png)")
    chat = visit(actor.url)
    chat.ask()
    link = chat.answer.get_by_role("link", name="a cat")
    expect(link).to_have_attribute("href", "https://cats.example/cat.png")
    expect(link).to_have_attribute("rel", "noopener noreferrer")
    expect(chat.answer.locator("img")).to_have_count(0)


def test_reasoning_is_folded(visit, actor):
    actor.say("<think>\nLet me *see*.\n</think>\n\nFour.")
    chat = visit(actor.url)
    thoughts = chat.turn.locator(".thoughts")
    with held_after(actor, 16):
        chat.send("Hello")
        expect(chat.turn.locator("summary")).to_have_text("Reasoning…")
    chat.wait()
    expect(chat.answer).to_have_text("Four.")
    expect(thoughts).to_be_hidden()
    chat.page.locator("summary", has_text=re.compile("^Reasoning$")).click()
    expect(thoughts).to_be_visible()
    expect(thoughts).to_have_text("Let me see.")
    actor.say("Five.")
    chat.ask()
    expect(chat.turn.locator("summary")).to_be_hidden()


@pytest.mark.parametrize("control", ["Stop", "Escape", "New chat"])
def test_stopping_ends_the_work_in_the_server(visit, actor, control):
    actor.say("**Once upon a time" + " and so on" * 100)
    chat, ends = visit(actor.url), actor.engine.stats.finished
    before = ends.copy()
    with held_after(actor, len(actor.encode("**Once upon"))):
        chat.send("Tell")
        expect(chat.answer.locator("strong")).to_have_text("Once upon")
        chat.box.press("Escape") if control == "Escape" else chat.button(control).click()
        wait_until(lambda: actor.get("/load").json()["server_load"] == 0)
    wait_until(lambda: not actor.engine.busy)
    assert ends - before == {"abort": 1}
    kept = [] if control == "New chat" else [user("Tell"), {"role": "assistant", "content": "**Once upon"}]
    assert chat.page.locator(".note").all_text_contents() == ["Stopped."] * bool(kept)
    actor.say("Fine")
    chat.ask("Go on")
    assert chat.sent[-1]["messages"] == [*kept, user("Go on")]


def test_retry_and_edit_replace_the_last_turn(visit, actor):
    chat = visit(actor.url)
    actor.say("First")
    chat.ask("One")
    chat.ask("Two")
    actor.say("Second")
    chat.retry()
    assert chat.page.locator(".answer").all_text_contents() == ["First", "Second"]
    assert chat.sent[-1] == chat.sent[-2]
    chat.button("Edit").click()
    expect(chat.box).to_have_value("Two")
    chat.ask("Too")
    assert [message["content"] for message in chat.sent[-1]["messages"]] == ["One", "First", "Too"]


def test_settings_reach_the_request_and_outlast_a_reload(visit, actor):
    chat = visit(actor.url)
    field = chat.page.get_by_label
    actor.say("A long reply")
    chat.ask()
    for label, value in {"System prompt": "Be brief", "Temperature": "0", "Max tokens": "3", "Seed": "7"}.items():
        field(label).fill(value)
    field("Reasoning").select_option("Off")
    chat.page.reload()
    chat.ask()
    expected = {"temperature": 0, "max_tokens": 3, "seed": 7, "reasoning_effort": "none"}
    assert {name: chat.sent[-1][name] for name in expected} == expected
    assert chat.sent[-1]["messages"][0] == {"role": "system", "content": "Be brief"}
    expect(chat.note).to_contain_text("cut at 3 tokens")
    chat.button("Reset").click()
    chat.retry()
    assert chat.sent[-1] == chat.sent[0]


def test_a_wrong_setting_is_pointed_at_and_loses_no_message(visit, actor):
    chat = visit(actor.url)
    chat.page.get_by_label("Temperature").fill("3")
    chat.button("Settings").click()
    chat.box.fill("Hello")
    chat.box.press("Enter")
    expect(chat.page.get_by_label("Temperature")).to_be_focused()
    assert (chat.sent, chat.box.input_value()) == ([], "Hello")


@pytest.mark.parametrize("own", [{}, {"temperature": 0.9}])
def test_sampling_is_steady_unless_the_model_has_defaults_of_its_own(visit, tiny, own):
    with scripted(tiny, override_generation_config=own | {"max_new_tokens": 2}) as server:
        chat, expected = visit(server.url), own or STEADY
        chat.ask()
        assert {name: value for name, value in chat.sent[0].items() if name in STEADY} == expected
        expect(chat.page.get_by_label("Temperature")).to_have_attribute("placeholder", str(expected["temperature"]))


def test_a_full_context_is_named_and_a_refused_message_spoils_no_later_one(visit, actor):
    chat = visit(actor.url)
    actor.say("word " * 40)
    chat.ask("x" * 5000)
    expect(chat.note).to_contain_text("maximum context length is 2048 tokens")
    expect(chat.turn.get_by_text("Later replies will not see this message.")).to_be_visible()
    chat.ask("x" * 1990)
    assert chat.sent[-1]["messages"] == [user("x" * 1990)]
    expect(chat.note).to_contain_text("fills the model's context of 2,048 tokens")


def test_a_server_that_shuts_down_in_mid_reply_says_so(visit, tiny):
    with ExitStack() as hold, obedient(tiny, shutdown_timeout=0) as server:
        server.say("abcdefghijk")
        chat = visit(server.url)
        hold.enter_context(held_after(server, 4))
        chat.send("Hello")
        expect(chat.answer).to_have_text("abcd")
    expect(chat.note).to_have_text("The server is shutting down.")
    expect(chat.answer).to_have_text("abcd")


def test_the_keyboard_and_an_input_method(visit, actor):
    actor.say("Yes")
    chat = visit(actor.url)
    keys, devtools = chat.page.keyboard, chat.page.context.new_cdp_session(chat.page)
    expect(chat.box).to_be_focused()
    keys.press("Enter")
    keys.type("one")
    keys.press("Shift+Enter")
    devtools.send("Input.imeSetComposition", {"text": "ni", "selectionStart": 2, "selectionEnd": 2})
    devtools.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13})
    keys.insert_text("你")
    devtools.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 229})
    keys.press("Enter")
    chat.wait()
    assert [request["messages"] for request in chat.sent] == [[user("one\n你")]]
    actor.say("No")
    for key in ("Shift+Tab", "Shift+Tab", "Enter"):  # past Edit, to Retry
        keys.press(key)
    expect(chat.answer).to_have_text("No")
    expect(chat.box).to_be_focused()


@pytest.mark.parametrize("is_secure", [True, False])
def test_code_and_replies_are_copied_as_written(visit, actor, is_secure):
    actor.say(reply := "*Run*:\n\n```make\nall:\n\techo '<b>'\n```")
    chat = visit(actor.url, permissions=["clipboard-read", "clipboard-write"])
    chat.ask()
    chat.page.evaluate("window.pasted = navigator.clipboard.readText.bind(navigator.clipboard), null")
    if not is_secure:
        chat.page.evaluate("delete Navigator.prototype.clipboard")
    for place, text in ((chat.answer, "all:\n\techo '<b>'"), (chat.turn.locator("footer"), reply)):
        place.get_by_role("button", name="Copy").click()
        wait_until(lambda text=text: chat.page.evaluate("pasted()") == text, 30)


def test_a_growing_reply_is_followed_unless_the_reader_scrolled_up(visit, actor):
    actor.say("a\n\n" * 80)
    chat = visit(actor.url)
    scroller = chat.page.locator("#scroller")
    chat.ask()
    expect(chat.button("Retry")).to_be_in_viewport()
    with held_after(actor, 120):
        chat.send("More")
        expect(chat.answer.locator("p")).to_have_count(40)
        top = scroller.evaluate("element => element.scrollTop -= 10")
    chat.wait()
    assert scroller.evaluate("element => element.scrollTop") == top


def test_on_a_phone_nothing_is_wider_than_the_screen(visit, actor):
    actor.say(WIDE)
    chat = visit(actor.url, **PHONE)
    chat.box.fill("y" * 200)
    chat.box.press("Enter")
    expect(chat.box).to_have_value("y" * 200 + "\n")
    chat.button("Send").tap()
    chat.wait()
    widths = "all => all.filter(item => item.checkVisibility()).map(item => item.scrollWidth)"
    assert set(chat.page.locator("html, #scroller, #panel").evaluate_all(widths)) == {PHONE["viewport"]["width"]}
    for name in ("Send", "Retry", "New chat"):
        expect(chat.button(name)).to_be_in_viewport(ratio=1)
    chat.button("Settings").tap()
    expect(chat.page.get_by_label("Temperature")).to_be_in_viewport(ratio=1)
    assert set(chat.page.locator("html, #panel").evaluate_all(widths)) == {PHONE["viewport"]["width"]}
    chat.button("Settings").tap()
    expect(chat.box).to_be_visible()


def test_the_page_follows_light_and_dark(visit, actor):
    def brightness(scheme):
        chat = visit(actor.url, color_scheme=scheme)
        expect(chat.box).to_be_visible()
        colours = chat.page.evaluate("['color', 'background-color'].map(key => getComputedStyle(document.body)[key])")
        return [round(sum(map(int, re.findall(r"\d+", colour))) / 765) for colour in colours]

    assert (brightness("light"), brightness("dark")) == ([0, 1], [1, 0])
