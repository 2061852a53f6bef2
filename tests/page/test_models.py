"""The page of a model that does not chat, and of one with adapters."""

import json
import os
import subprocess

import pytest

from support import checkpoints, retrieval
from support.adapters import write_adapter
from support.browser import PHONE, expect
from support.scripted import scripted

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("labels", "title", "field"),
    [
        ((), "an embedding model", "embedding"),
        (("fit",), "a reranker", "relevance_score"),
        ("abc", "a classifier", "probs"),
    ],
)
def test_a_model_that_pools_shows_a_command_that_works(visit, tmp_path, labels, title, field):
    folder = retrieval.write_classifier(tmp_path, *labels) if labels else retrieval.write_embedder(tmp_path)
    with scripted(folder, served_model_name="it's $(exit) `m`", api_key="secret") as server:
        chat = visit(server.url, **PHONE)
        chat.page.get_by_label("API key").fill("secret")
        chat.button("Continue").tap()
        expect(chat.page.get_by_role("heading", name=f"This is {title}")).to_be_visible()
        expect(chat.page.locator("#plan dd").first).to_be_visible()
        expect(chat.box).to_be_hidden()
        command = chat.page.locator("#use-command").text_content()
        variables = {"PATH": os.environ["PATH"], "VLLM_API_KEY": "secret"}
        reply = json.loads(subprocess.run(["sh", "-c", command], env=variables, capture_output=True, timeout=60).stdout)
    assert field in (reply.get("data") or reply["results"])[0]
    assert "secret" not in command


def test_a_model_with_no_chat_template_shows_how_to_continue_a_text(visit, tiny_copy):
    checkpoints.write_tokenizer(tiny_copy, template=None)
    with scripted(tiny_copy) as server:
        server.say(" east")
        chat = visit(server.url)
        expect(chat.page.get_by_role("heading", name="This is a model with no chat template")).to_be_visible()
        expect(chat.box).to_be_hidden()
        command = chat.page.locator("#use-command").text_content()
        reply = subprocess.run(["sh", "-c", command], env={"PATH": os.environ["PATH"]}, capture_output=True, timeout=60)
    assert json.loads(reply.stdout)["choices"][0]["text"] == " east"


def test_adapters_can_be_chosen_as_they_come_and_go(visit, tiny, tmp_path, monkeypatch):
    write_adapter(tiny, tmp_path)
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    settings = {"served_model_name": ["m", "alias"], "override_generation_config": {"max_new_tokens": 12}}
    with scripted(tiny, lora_modules=[f"<b>tuned={tmp_path}"], **settings) as server:
        chat = visit(server.url)
        choice = chat.page.get_by_label("Model", exact=True)
        expect(choice.locator("option")).to_have_text(["m", "<b>tuned"])
        chat.page.get_by_label("Temperature").fill("0")
        chat.ask()
        base = chat.answer.text_content()
        choice.select_option("<b>tuned")
        chat.retry()
        assert chat.answer.text_content() != base
        expect(chat.turn.locator(".speed")).to_contain_text("<b>tuned ·")
        assert server.post("/v1/load_lora_adapter", {"lora_name": "new", "lora_path": str(tmp_path)}).is_success
        assert server.post("/v1/unload_lora_adapter", {"lora_name": "<b>tuned"}).is_success
        chat.button("New chat").click()
        expect(choice.locator("option")).to_have_text(["m", "new", "<b>tuned"])
        chat.ask()
        expect(chat.note).to_contain_text("does not exist")
