"""An mmproj file: the vision tower that goes with a model's GGUF file."""

from firstlight.checkpoint.config import Config
from firstlight.checkpoint.files import Json
from firstlight.checkpoint.gguf.header import Header
from firstlight.checkpoint.gguf.metadata import settings_of, texts_of

# The architectures whose towers firstlight runs, and their names once they have one.
SEEING = {
    "qwen3vl": "Qwen3VLForConditionalGeneration",
    "qwen3vlmoe": "Qwen3VLMoeForConditionalGeneration",
    "qwen35": "Qwen3_5ForConditionalGeneration",
    "qwen35moe": "Qwen3_5MoeForConditionalGeneration",
}
TOKENS = {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"}
TOKENS |= {"image_token_id": "<|image_pad|>"}


def mismatch(architecture: str, text: Config, projector: Header) -> str | None:
    """Why the two cannot go together, if they cannot."""
    clip = settings_of(projector, "clip")
    kind = clip.get("projector_type", clip.get("vision.projector_type", ""))
    if architecture not in SEEING:
        return f"firstlight serves {architecture} with only text"
    if kind != "qwen3vl_merger":
        held = f"a {kind!r:.40} tower" if kind else "no vision tower"
        return f"it holds {held}, and {architecture} needs qwen3vl_merger"
    if (width := clip.get("vision.projection_dim", 0)) != text.count("hidden_size"):
        return f"it is for a model of width {width}, and this one's is {text.count('hidden_size')}"
    return None


def with_tower(architecture: str, text: Config, model: Header, projector: Header) -> Config:
    own, vocabulary = settings_of(projector, "clip.vision"), texts_of(model, "tokenizer.ggml.tokens")
    deepstack = own.optional("is_deepstack_layers", list[bool]) or []
    vision = {
        "depth": own.count("block_count"),
        "hidden_size": own.count("embedding_length"),
        "intermediate_size": own.count("feed_forward_length"),
        "num_heads": own.count("attention.head_count"),
        "patch_size": own.count("patch_size"),
        "spatial_merge_size": own.count("spatial_merge_size", 2),
        "num_position_embeddings": (own.count("image_size") // own.count("patch_size")) ** 2,
        "deepstack_visual_indexes": [index for index, flag in enumerate(deepstack) if flag],
    }
    tokens = {key: vocabulary.index(token) for key, token in TOKENS.items() if token in vocabulary}
    whole = {"architectures": [SEEING[architecture]], "text_config": text.values, "vision_config": vision}
    return Config(whole | tokens, text.origin)


def processor_settings(projector: Header) -> Json:
    """As preprocessor_config.json has them."""
    own = settings_of(projector, "clip.vision").values
    sizes = {key: own.get(f"image_{key}") for key in ("min_pixels", "max_pixels")}
    return sizes | {key: own.get(key) for key in ("image_mean", "image_std")}
