"""Pictures as people send them. Every address that is opened is a mock of the test's own, on loopback."""

import sys
import time

import anthropic
import numpy as np
import pytest
from PIL import Image

from firstlight.config import limits
from firstlight.frontend.pictures.addresses import is_public
from firstlight.frontend.pictures.decoding import decode
from support.chats import CHAT
from support.pictures import asking, data_url, encoded, noise
from support.scripted import scripted
from support.servers import mock_site, serving

PNG = encoded(noise(96, 64))


@pytest.fixture(scope="module")
def server(seeing):
    with scripted(seeing) as running:
        yield running


def reply(server, *urls):
    response = server.post(CHAT, {"messages": asking(*urls), "max_tokens": 3, "temperature": 0, "logprobs": True})
    return (
        response.json()["choices"][0]["logprobs"]
        if response.is_success
        else (response.status_code, response.json()["error"]["message"])
    )


def refused(server, url, words):
    status, message = reply(server, url)
    return status == 400 and words in message


def test_the_command_line_of_a_thor_start(seeing):
    flags = ["--served-model-name", "Qwen3-VL-8B-Instruct", "--gpu-memory-utilization", "0.7", "--skip-mm-profiling"]
    with serving(
        "--model", seeing, *flags, command=[sys.executable, "-m", "firstlight.entrypoints.openai.api_server"]
    ) as server:
        ask, url = {"model": "Qwen3-VL-8B-Instruct", "max_tokens": 2}, data_url(PNG)
        counted = server.client().chat.completions.create(**ask, messages=asking(url)).usage.prompt_tokens
        text = {"type": "text", "text": "What is this?"}
        block = {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]},
        }
        claude = anthropic.Anthropic(base_url=server.url, api_key="none")
        usage = claude.messages.create(**ask, messages=[{"role": "user", "content": [block, text]}]).usage
        parts = [{"type": "input_image", "image_url": url}, text | {"type": "input_text"}]
        response = server.client().responses.create(
            input=[{"role": "user", "content": parts}], max_output_tokens=2, model=ask["model"]
        )
        assert (
            counted == usage.input_tokens + usage.cache_read_input_tokens == response.usage.input_tokens == 32 + 2 + 6
        )


def rotated():
    image, exif = Image.new("RGB", (64, 96), "blue"), Image.Exif()
    image.paste("red", (0, 48, 64, 96))
    exif[0x0112] = 6  # to be turned clockwise, which brings the bottom to the left
    return encoded(image, "JPEG", exif=exif)


RED = Image.new("RGB", (96, 64), "red")
KINDS = {
    "jpeg": (encoded(RED, "JPEG"), (255, 0, 0)),
    "webp": (encoded(RED, "WEBP"), (255, 0, 0)),
    "animated gif": (encoded(RED, "GIF", save_all=True, append_images=[Image.new("RGB", RED.size)]), (255, 0, 0)),
    "cmyk": (encoded(RED.convert("CMYK"), "JPEG"), (255, 0, 0)),
    "exif": (rotated(), (255, 0, 0)),
    "grey": (encoded(Image.new("L", RED.size, 90)), (90, 90, 90)),
    "16-bit grey": (encoded(Image.new("I;16", RED.size, 90 << 8)), (90, 90, 90)),
    "half transparent": (encoded(Image.new("RGBA", RED.size, (0, 0, 0, 128))), (127, 127, 127)),
    "transparent palette": (encoded(Image.new("P", RED.size), "GIF", transparency=0), (255, 255, 255)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_picture_comes_out_upright_in_rgb(server, kind):
    content, corner = KINDS[kind]
    picture = decode(content, server.started.plan.model.tower.vision, 100)
    assert picture.pixels.shape == (64, 96, 3)
    np.testing.assert_allclose(picture.pixels[0, 0], corner, atol=4)
    assert reply(server, data_url(content))["content"]


def test_broken_and_oversized_pictures_and_video(server):
    assert refused(server, data_url(b"not a picture"), "is not one of these")
    assert refused(server, data_url(PNG[: len(PNG) // 2]), "cannot be read")
    assert refused(server, "data:image/png;base64,A", "base64")
    assert refused(server, data_url(encoded(Image.new("1", (10_000, 9_000)))), "outside the limit")
    assert refused(server, data_url(encoded(Image.new("1", (20_000, 20_000)))), "exceeds limit")
    assert refused(server, data_url(encoded(Image.new("1", (300, 1)))), "200 times")
    assert refused(server, "picture.png", "needs a data:")
    video = server.post(CHAT, {"messages": [{"role": "user", "content": [{"type": "video_url", "video_url": {}}]}]})
    assert (video.status_code, "not video" in video.text) == (400, True)


def test_a_private_address_sees_no_connection(server):
    with mock_site(lambda _: (200, {}, PNG)) as (url, asked):
        assert refused(server, url, "a private address")
        assert refused(server, url.replace("127.0.0.1", "localhost"), "a private address")
    assert asked == []


def test_an_allowed_host_its_redirects_and_its_limits(seeing, monkeypatch):
    def answer(path):
        time.sleep(2 * (path == "/slow"))
        redirects = {"/here": "/a.png", "/away": other, "/loop": "/loop", "/file": "file:///a.png"}
        if path in redirects:
            return 302, {"Location": redirects[path]}, b""
        return 404 if path == "/missing" else 200, {}, PNG + bytes(100_000 * (path == "/large"))

    with (
        mock_site(answer) as (url, _),
        mock_site(answer) as (other, asked_elsewhere),
        scripted(seeing, allowed_media_domains=[url.removeprefix("http://")]) as server,
    ):
        assert reply(server, f"{url}/here") == reply(server, data_url(PNG))
        monkeypatch.setattr(limits, "PICTURE_BYTES", 50_000)
        problems = {"away": "not in --allowed", "loop": "more than 5", "file": "only to the web", "missing": "404"}
        for path, words in (problems | {"large": "larger than"}).items():
            assert refused(server, f"{url}/{path}", words), path
        monkeypatch.setattr(limits, "FETCH_SECONDS", 0.3)
        assert refused(server, f"{url}/slow", "did not arrive")
    assert asked_elsewhere == []


def test_files_only_under_the_allowed_folder(seeing, server, tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    for path in (allowed / "a b.png", tmp_path / "allowed-not.png"):
        path.write_bytes(PNG)
    (allowed / "link.png").symlink_to(tmp_path / "allowed-not.png")
    assert refused(server, (allowed / "a b.png").as_uri(), "only under --allowed-local-media-path")
    with scripted(seeing, allowed_local_media_path=allowed) as permissive:
        assert reply(permissive, (allowed / "a b.png").as_uri()) == reply(server, data_url(PNG))
        for name in ("link.png", "../allowed-not.png"):
            assert refused(permissive, f"file://{allowed}/{name}", "outside")


PRIVATE = """0.0.0.0 10.1.2.3 100.64.0.1 127.8.9.1 169.254.1.1 172.31.0.1 192.0.0.8 192.168.0.1 224.0.0.1
255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: fc00::1 fe80::1%lo fec0::1 ff0e::1"""


def test_which_addresses_are_public():
    assert not any(map(is_public, PRIVATE.split()))
    assert all(map(is_public, ["93.184.216.34", "172.32.0.1", "2606:2800:220:1::1", "::ffff:93.184.216.34"]))
