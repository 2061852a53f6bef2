"""The families, a file each. A file defines `Network`, and is imported only when a model needs it."""

import importlib
import re

from firstlight.checkpoint.config import Config
from firstlight.checkpoint.purpose import bidirectional_setting
from firstlight.errors import Cause, StartError
from firstlight.models.layers.family import Family

# A file, and its architectures with their model_type. A config that names no architecture is found by the latter.
FAMILIES = [
    ("llama", {"LlamaForCausalLM": "llama", "MistralForCausalLM": "mistral", "Qwen2ForCausalLM": "qwen2"}),
    ("qwen3", {"Qwen3ForCausalLM": "qwen3", "Qwen3MoeForCausalLM": "qwen3_moe"}),
    ("qwen3", {"Qwen3VLForConditionalGeneration": "qwen3_vl"}),
    ("qwen3_5", {"Qwen3_5ForConditionalGeneration": "qwen3_5", "Qwen3_5ForCausalLM": "qwen3_5_text"}),
    ("qwen3_5", {"Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe", "Qwen3_5MoeForCausalLM": "qwen3_5_moe_text"}),
    ("gemma3", {"Gemma3ForCausalLM": "gemma3_text", "Gemma3ForConditionalGeneration": "gemma3"}),
    ("gemma4", {"Gemma4ForConditionalGeneration": "gemma4", "Gemma4ForCausalLM": "gemma4_text"}),
    ("gemma4", {"Gemma4UnifiedForConditionalGeneration": "gemma4_unified"}),
    ("gemma4", {"Gemma4UnifiedForCausalLM": "gemma4_unified_text"}),
    ("gpt_oss", {"GptOssForCausalLM": "gpt_oss"}),
    ("granite", {"GraniteForCausalLM": "granite", "GraniteMoeHybridForCausalLM": "granitemoehybrid"}),
    ("qwen3", {"Qwen3VLMoeForConditionalGeneration": "qwen3_vl_moe"}),
    ("qwen3_next", {"Qwen3NextForCausalLM": "qwen3_next"}),
    ("mixtral", {"MixtralForCausalLM": "mixtral"}),
    ("ministral3", {"Ministral3ForCausalLM": "ministral3", "Mistral3ForConditionalGeneration": "mistral3"}),
    ("phi3", {"Phi3ForCausalLM": "phi3"}),
    ("lfm2", {"Lfm2ForCausalLM": "lfm2", "Lfm2MoeForCausalLM": "lfm2_moe"}),
    ("glm4_moe", {"Glm4MoeForCausalLM": "glm4_moe"}),
    ("minimax_m2", {"MiniMaxM2ForCausalLM": "minimax_m2"}),
    ("nemotron_h", {"NemotronHForCausalLM": "nemotron_h"}),
    ("deepseek_v3", {"DeepseekV3ForCausalLM": "deepseek_v3", "Glm4MoeLiteForCausalLM": "glm4_moe_lite"}),
    ("deepseek_v3", {"KimiK25ForConditionalGeneration": "kimi_k25", "Kimi_K25ForConditionalGeneration": "kimi_k25"}),
    ("deepseek_v32", {"DeepseekV32ForCausalLM": "deepseek_v32", "GlmMoeDsaForCausalLM": "glm_moe_dsa"}),
    ("deepseek_v4", {"DeepseekV4ForCausalLM": "deepseek_v4"}),
    ("bert", {"BertModel": "bert", "RobertaModel": "roberta", "XLMRobertaModel": "xlm-roberta"}),
    ("bert", {"CamembertModel": "camembert"}),
    ("distilbert", {"DistilBertModel": "distilbert"}),
    ("modernbert", {"ModernBertModel": "modernbert"}),
]
POOLING_FAMILIES = ("bert", "distilbert", "modernbert", "llama", "qwen3", "qwen3_5", "gemma3")
# The same network with another head, or with none.
_POOLING_ENDING = re.compile(r"(Text)?(Bidirectional)?(Model|ForSequenceClassification|ForMaskedLM|ForPreTraining)$")

_FILES = {architecture: file for file, types in FAMILIES for architecture in types}


def _architecture(config: Config) -> str | None:
    named, model_type = config.optional("architectures", list[str]) or [], config.get("model_type", "")
    by_type = [architecture for _, types in FAMILIES for architecture, own in types.items() if own == model_type]
    stems = [name[: found.start()] for name in named if (found := _POOLING_ENDING.search(name))]
    relatives = [stem + ending for stem in stems for ending in ("ForCausalLM", "ForConditionalGeneration", "Model")]
    return next((architecture for architecture in [*(named or by_type), *relatives] if architecture in _FILES), None)


def has_family(config: Config) -> bool:
    return _architecture(config) is not None


def check_pools(config: Config) -> None:
    if _FILES.get(_architecture(config) or "") not in POOLING_FAMILIES:
        message = f"firstlight does not embed or score with this model's architecture: {architecture_title(config)}."
        if key := bidirectional_setting(config):
            message += f" It cannot generate text either, since {key} in its config lets tokens attend to later ones."
        known = "BERT, DistilBERT, RoBERTa, XLM-RoBERTa, ModernBERT, Qwen2, Qwen3, Qwen3.5, Llama, Mistral or Gemma 3"
        raise StartError(Cause.ARCHITECTURE_UNSUPPORTED, message, f"choose a model that is built on {known}")


def architecture_title(config: Config) -> str:
    named = config.optional("architectures", list[str]) or []
    return ", ".join(named) or config.get("model_type", "") or "not named in its config.json"


def read_network(config: Config) -> Family:
    if (architecture := _architecture(config)) is None:
        message = f"firstlight has no file for this model's architecture: {architecture_title(config)}."
        fixes = "drop --model-impl, so that transformers runs it", f"or choose one of these: {', '.join(_FILES)}"
        raise StartError(Cause.ARCHITECTURE_UNSUPPORTED, message, *fixes)
    network: Family = importlib.import_module(f"{__name__}.{_FILES[architecture]}").Network(architecture, config)
    return network
