"""Headless Chromium, for the chat page. Every test here is slow, and playwright is imported only when one runs."""

import shutil
from contextlib import ExitStack

import pytest

from support.browser import FLAGS, Visit, obedient


@pytest.fixture(scope="module")  # while playwright runs, its thread can start no other event loop
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=FLAGS) as running:
        yield running


@pytest.fixture
def visit(browser):
    """Opens an address. A script's error, a breach of the policy or a request to another origin fails the test."""
    visits = []
    with ExitStack() as contexts:

        def opened(url, **options):
            visits.append(Visit(contexts.enter_context(browser.new_context(**options)).new_page(), url))
            return visits[-1]

        yield opened
        assert [fault for item in visits for fault in item.faults] == []


@pytest.fixture(scope="module")
def actor(tiny):
    with obedient(tiny) as server:
        yield server
