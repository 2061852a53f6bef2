import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers

from firstlight import RequestError
from firstlight.frontend.messages import normalize
from firstlight.frontend.stream import TextStream
from firstlight.frontend.template import ChatTemplate
from firstlight.frontend.tokenizer import Tokenizer


@given(
    st.text("ab 龘🙂", max_size=20),
    st.lists(st.text("ab🙂", min_size=1, max_size=3), max_size=3),
    st.booleans(),
    st.data(),
)
def test_streamed_text_does_not_depend_on_where_tokens_are_cut(text, stops, keep, data):
    content, stream, pieces, stopped = text.encode(), TextStream(stops, keep), [], None
    cuts = sorted(data.draw(st.sets(st.integers(0, len(content)))) | {0, len(content)})
    for start, end in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
        stopped = stopped or stream.push(content[start:end])
        pieces.append(stream.take())
    stream.close()
    expected = next((text[:end] for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), text)
    if not keep:
        expected = expected.removesuffix(max((stop for stop in stops if expected.endswith(stop)), key=len, default=""))
    assert "".join(pieces) + stream.take() == expected


def test_byte_level_pieces_spell_what_the_tokenizer_decodes(smol):
    tokenizer, text = Tokenizer(smol), "naïve 龘🙂\n\t x<|im_end|>"
    assert b"".join(map(tokenizer.piece, tokenizer.encode(text))).decode() == text
    assert tokenizer.piece(10**6) == b""


def test_sentencepiece_pieces_keep_spaces_and_bytes(tmp_path):
    spellings = ["<unk>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Backend(models.BPE({item: i for i, item in enumerate(spellings)}, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)
    assert b"".join(map(tokenizer.piece, tokenizer.encode("ab a 龘"))).decode() == " ab a 龘"


@pytest.mark.parametrize("options", [{}, {"add_generation_prompt": False, "continue_final_message": True}])
def test_templates_render_as_in_transformers(tiny, smol, options):
    from transformers import AutoTokenizer

    tools = [
        {"type": "function", "function": {"name": "z", "description": "a<b & 北京", "parameters": {"b": 1, "a": 2}}}
    ]
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}]
    for folder in (tiny, smol):
        theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
            messages, tools=tools, tokenize=False, **{"add_generation_prompt": True} | options
        )
        assert (
            ChatTemplate(folder, Tokenizer(folder), None, {}).render(normalize(messages), tools=tools, **options)
            == theirs
        )


def test_messages_take_the_shape_that_templates_expect():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": json.dumps({"x": 1})}}
    parts = [{"type": "text", "text": text} for text in ("a", "", "b")]
    user, assistant = normalize(
        [
            {"role": "user", "content": parts},
            {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "r"},
        ]
    )
    assert user["content"] == "a\n\nb"
    assert (assistant["content"], assistant["reasoning_content"]) == ("", "r")
    assert assistant["tool_calls"][0]["function"]["arguments"] == {"x": 1}


@pytest.mark.parametrize("source", ["{{ messages.__class__.__mro__[1].__subclasses__() }}", "{{ messages.append(1) }}"])
def test_templates_run_in_a_sandbox(tiny, source):
    with pytest.raises(RequestError, match="unsafe"):
        ChatTemplate(tiny, Tokenizer(tiny), source, {}).render([{"role": "user", "content": ""}])
