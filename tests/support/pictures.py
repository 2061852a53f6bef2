"""A small Qwen3-VL that transformers wrote, pictures for it, and transformers as their judge."""

import base64
import io

import numpy as np
from PIL import Image

from support import checkpoints
from support.accuracy import Judge

MARKS = "<|vision_start|><|image_pad|><|vision_end|>"
IMAGE_TOKEN = 4
TOKENS = {"vision_start_token_id": 3, "image_token_id": IMAGE_TOKEN, "vision_end_token_id": 5, "video_token_id": 330}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}" + MARKS + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def processor():
    from transformers import Qwen2VLImageProcessorPil

    size = {"shortest_edge": 64 * 64, "longest_edge": 320 * 320}
    return Qwen2VLImageProcessorPil(size=size, patch_size=16, image_mean=[0.5, 0.4, 0.6], image_std=[0.5, 0.3, 0.4])


def write_seeing(folder, layers=4):
    import torch
    from transformers import AutoModelForImageTextToText, Qwen3VLConfig

    rope = {"rope_type": "default", "rope_theta": 100, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    text = checkpoints.SHAPE | {"num_hidden_layers": layers, "head_dim": 32, "rope_parameters": rope}
    vision = {"depth": 3, "hidden_size": 72, "num_heads": 2, "intermediate_size": 100, "out_hidden_size": 192}
    vision |= {"num_position_embeddings": 49, "deepstack_visual_indexes": [0, 1], "initializer_range": 0.08}
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(Qwen3VLConfig(text_config=text, vision_config=vision, **TOKENS))
    model.model.visual.pos_embed.weight.data.normal_(0, 1)
    checkpoints.randomize(model).bfloat16().save_pretrained(folder)
    write_tokenizer_and_processor(folder)
    return folder


def write_tokenizer_and_processor(folder):
    processor().save_pretrained(folder)
    checkpoints.write_tokenizer(
        folder, [*checkpoints.SPECIAL, "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"], TEMPLATE
    )


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encoded(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def asking(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]


def prompt_with(*images):
    return {"prompt": f"Look: {f'{MARKS} and ' * len(images)}tell me.", "multi_modal_data": {"image": list(images)}}


class PictureJudge(Judge):
    def __init__(self, folder):
        super().__init__(folder, "AutoModelForImageTextToText")

    def check_pictures(self, llm, images_of_each, new_tokens=30):
        self._images = images_of_each
        bans = {"logit_bias": {IMAGE_TOKEN: -100, 330: -100}}  # transformers would take them for a picture's
        return self.check(llm, [prompt_with(*images) for images in images_of_each], new_tokens, **bans)

    def extra_inputs(self, index, tokens):
        import torch

        if not self._images[index]:
            return {}
        kinds = (torch.tensor([tokens]) == IMAGE_TOKEN).int()
        return {**processor()(self._images[index], return_tensors="pt"), "mm_token_type_ids": kinds}
