"""Pictures in the chat page."""

import pytest

from support.browser import expect, obedient
from support.pictures import data_url, encoded, noise

pytestmark = pytest.mark.slow

PNGS = [encoded(noise(96, 64, seed)) for seed in range(3)]
HAND_OVER = """(element, [how, name, type, bytes, text]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, {type}));
    if (text) for (const kind of ["text/plain", "text/html"]) data.setData(kind, text);
    const options = {bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data};
    return !element.dispatchEvent(new (how === "paste" ? ClipboardEvent : DragEvent)(how, options));
}"""


@pytest.fixture(scope="module")
def server(seeing):
    with obedient(seeing, limit_mm_per_prompt={"image": 3}) as running:
        running.say("Noise")
        yield running


def hand_over(chat, how, content, name="a.png", kind="image/png", text=""):
    """Pastes or drops a file, or one of so many zeros. Returns whether the page took the event."""
    return chat.box.evaluate(HAND_OVER, [how, name, kind, content if isinstance(content, int) else [*content], text])


def opened(visit, server):
    chat = visit(server.url)
    expect(chat.box).to_be_visible()
    return chat, chat.page.locator("#tray img"), chat.page.locator("#warning")


def test_pictures_are_picked_pasted_and_dropped(visit, server):
    chat, waiting, warning = opened(visit, server)
    with chat.page.expect_file_chooser() as chooser:
        chat.button("Add pictures").click()
    chooser.value.set_files({"name": "<b>.png", "mimeType": "image/png", "buffer": PNGS[0]})
    assert hand_over(chat, "paste", PNGS[1], "pasted.png")
    assert hand_over(chat, "drop", PNGS[2])
    hand_over(chat, "drop", PNGS[2])
    expect(warning).to_have_text("This server takes at most 3 pictures.")
    chat.button("Remove pasted.png").click()
    chat.ask("What is this?")
    expect(chat.answer).to_have_text("Noise")
    parts = [{"type": "image_url", "image_url": {"url": data_url(png)}} for png in PNGS[::2]]
    assert chat.sent[0]["messages"][0]["content"] == [*parts, {"type": "text", "text": "What is this?"}]
    assert chat.turn.locator("img").evaluate_all("all => all.map(item => item.naturalWidth)") == [96, 96]
    expect(waiting).to_have_count(0)
    chat.button("Edit").click()
    expect(waiting).to_have_count(2)
    chat.ask("")
    assert chat.sent[1]["messages"][0]["content"] == parts


def test_what_is_no_picture_or_too_large_is_named(visit, server):
    chat, waiting, warning = opened(visit, server)
    assert not hand_over(chat, "paste", PNGS[0], text="cells of a spreadsheet")
    hand_over(chat, "drop", b"%PDF", "paper.pdf", "application/pdf")
    expect(warning).to_contain_text("paper.pdf is not a PNG")
    hand_over(chat, "drop", 25 << 20, "huge.png")
    expect(warning).to_have_text("huge.png is larger than the limit of 24 MiB.")
    expect(waiting).to_have_count(0)
    hand_over(chat, "drop", PNGS[0][:60])
    chat.ask()
    expect(chat.note).to_contain_text("picture", ignore_case=True)
    for _ in range(2):
        hand_over(chat, "drop", 13 << 20)
    chat.ask()
    expect(chat.note).to_contain_text("larger than the server's limit of 32 MiB")
    chat.ask()
    expect(chat.answer).to_have_text("Noise")


def test_a_model_that_does_not_see_says_so(visit, actor):
    chat, waiting, warning = opened(visit, actor)
    assert hand_over(chat, "drop", PNGS[0])
    expect(warning).to_have_text("This model takes only text.")
    expect(waiting).to_have_count(0)
