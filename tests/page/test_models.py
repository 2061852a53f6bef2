"""The page of a model that does not chat, and of one with adapters."""

import json
import os
import subprocess

import pytest

from support import retrieval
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
