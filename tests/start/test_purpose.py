"""Whether a checkpoint generates, embeds or classifies, by its small files and the flags."""

import json

import pytest

from firstlight import StartError
from firstlight.config.resolve import resolve
from firstlight.startup.plan import check_flags, draft_plan
from firstlight.startup.report import _pooling_rows
from firstlight.startup.source import Finder
from support import checkpoints, configs, encoders

QWEN = configs.QWEN3_06B
BERT = {"architectures": ["BertModel"], "model_type": "bert"} | encoders.SHAPE
CROSS = BERT | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
IDENTITY = "torch.nn.modules.linear.Identity"
SIGMOID = {"hf_overrides": {"sbert_ce_default_activation_function": "Sigmoid"}}


def modules(*kinds):
    return [{"type": f"sentence_transformers.models.{kind}", "path": kind * (kind != "Transformer")} for kind in kinds]


MEAN = {"modules.json": modules("Transformer", "Pooling"), "Pooling/config.json": {"pooling_mode_mean_tokens": True}}
NORMALIZED = MEAN | {"modules.json": modules("Transformer", "Pooling", "Normalize")}
BY_LOGITS = {"modules.json": modules("Transformer", "LogitScore")}
BY_LOGITS["LogitScore/config.json"] = {"true_token_id": 9, "false_token_id": 4}
QWENS_RERANKER = BY_LOGITS | {"config_sentence_transformers.json": {"activation_fn": IDENTITY}}


def planned(folder, config, files=None, encoding="utf-8", **settings):
    for name, content in ({"config.json": config} | (files or {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content), encoding)
    finder = Finder(settings := resolve({"model": folder, "threads": 1} | settings))
    return draft_plan(settings, finder.at_hand(), finder.notices + check_flags(settings, finder.declared))


def described(plan):
    if not (head := plan.model.head):
        return "generates"
    reply = head.reply
    last = reply.activation if reply.task == "classify" else "normalized" if reply.normalizes else "raw"
    return f"{reply.task} {' '.join(head.modes)} {last}"


@pytest.mark.parametrize(
    ("config", "files", "settings", "expected"),
    [
        (BERT, MEAN, {}, "embed mean raw"),
        (BERT, NORMALIZED, {"task": "embedding"}, "embed mean normalized"),
        (BERT, NORMALIZED, {"override_pooler_config": {"pooling_type": "CLS", "normalize": False}}, "embed cls raw"),
        (BERT, {}, {}, "embed cls normalized"),
        (BERT | {"architectures": None}, MEAN, {"task": "score"}, "embed mean raw"),
        (CROSS, {}, {}, "classify cls sigmoid"),
        (CROSS | {"sbert_ce_default_activation_function": IDENTITY}, {}, {"task": "score"}, "classify cls identity"),
        (CROSS | {"sbert_ce_default_activation_function": IDENTITY}, {}, SIGMOID, "classify cls sigmoid"),
        (CROSS, {"config_sentence_transformers.json": {"activation_fn": IDENTITY}}, {}, "classify cls identity"),
        (CROSS | {"id2label": None}, {}, {"runner": "pooling"}, "classify cls softmax"),
        (CROSS | {"num_labels": 4, "problem_type": "multi_label_classification"}, {}, {}, "classify cls sigmoid"),
        (CROSS, {}, {"convert": "embed"}, "embed cls normalized"),
        (QWEN, {}, {}, "generates"),
        (QWEN, MEAN, {"runner": "generate"}, "generates"),
        (QWEN, NORMALIZED, {}, "embed mean normalized"),
        (QWEN, {}, {"runner": "pooling"}, "embed lasttoken normalized"),
        (QWEN, {}, {"task": "classify"}, "classify lasttoken sigmoid"),
        (QWEN, BY_LOGITS, {}, "classify lasttoken sigmoid"),
        (QWEN, QWENS_RERANKER, {}, "classify lasttoken identity"),
        (QWEN | {"architectures": ["MistralModel"], "model_type": "mistral"}, {}, {}, "embed lasttoken normalized"),
    ],
)
def test_what_a_model_does(tmp_path, config, files, settings, expected):
    assert described(planned(tmp_path, config, files, **settings)) == expected


def test_named_tokens_win_over_a_rerankers_files_and_give_probabilities(tmp_path):
    checkpoints.write_tokenizer(tmp_path)
    vocabulary = json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"]
    plan = planned(tmp_path, QWEN, QWENS_RERANKER, hf_overrides={"classifier_from_token": ["n", "y"]})
    assert (plan.model.pooling.answers, plan.model.pooling.activation) == (
        (vocabulary["n"], vocabulary["y"]),
        "sigmoid",
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    assert described(planned(tmp_path, BERT, NORMALIZED, encoding)) == "embed mean normalized"


@pytest.mark.parametrize(
    ("config", "files", "settings", "words"),
    [
        (QWEN | {"architectures": ["Qwen2ForRewardModel"]}, {}, {}, "This is a reward model"),
        (BERT | {"architectures": ["BertForTokenClassification"]}, {}, {}, "labels each token"),
        (BERT | {"architectures": ["MPNetModel"], "model_type": "mpnet"}, MEAN, {}, "architecture: MPNetModel"),
        (BERT | {"position_embedding_type": "alibi"}, MEAN, {}, "position_embedding_type = 'alibi'"),
        (BERT, MEAN, {"runner": "generate"}, "cannot generate text: its architecture is BertModel"),
        (QWEN | {"is_causal": False}, {}, {"runner": "generate"}, "its tokens attend to later ones"),
        (BERT, MEAN, {"convert": "classify"}, "no classification head"),
        (BERT, {"modules.json": MEAN["modules.json"]}, {}, "Pooling/config.json is missing"),
        (BERT, MEAN | {"modules.json": modules("Pooling", "WordWeights")}, {}, "the steps Pooling, WordWeights"),
        (BERT, MEAN | {"modules.json": [{"type": "Pooling", "path": "../x"}]}, {}, "outside the checkpoint"),
        (BERT, MEAN | {"Pooling/config.json": {"pooling_mode": "median"}}, {}, "pooling_mode = 'median'"),
        (BERT, MEAN, {"pooler_config": {"dimensions": 500}}, "vectors have 128"),
        (BERT, MEAN, {"max_model_len": 701, "allow_long_max_model_len": True}, "only 700 positions"),
    ],
)
def test_what_cannot_be_served_is_told_why(tmp_path, config, files, settings, words):
    with pytest.raises(StartError, match=words):
        planned(tmp_path, config, files, **settings)


@pytest.mark.parametrize(
    ("config", "files", "settings", "length"),
    [
        (BERT, {"sentence_bert_config.json": {"max_seq_length": 256}}, {}, 256),
        (BERT, {"sentence_bert_config.json": {"max_seq_length": 256}}, {"max_model_len": 500}, 500),
        (BERT, {"tokenizer_config.json": {"model_max_length": 300}}, {}, 300),
        (BERT, {"tokenizer_config.json": {"model_max_length": 10**30}}, {}, 700),
        (BERT | {"architectures": ["XLMRobertaModel"], "model_type": "xlm-roberta"}, {}, {}, 698),
    ],
)
def test_the_length_is_the_one_that_it_was_trained_on(tmp_path, config, files, settings, length):
    assert planned(tmp_path, config, MEAN | files, **settings).memory.context == length


def test_the_task_line_shows_what_a_request_gets(tmp_path):
    files = {"config_sentence_transformers.json": {"truncate_dim": 32}}
    files["sentence_bert_config.json"] = {"modality_config": {"message": {"format": "flat"}}}
    (row,) = _pooling_rows(planned(tmp_path, QWEN, NORMALIZED | files))
    assert row[1].endswith("mean pooling, 32 dimensions, normalized, texts in the chat template")


def test_generating_models_with_such_names_are_not_taken_to_embed(tmp_path):
    own_code = {"auto_map": {"AutoModelForCausalLM": "modeling.ChatGLM"}}
    for name, kind, more in [("GPT2LMHeadModel", "gpt2", {}), ("ChatGLMModel", "chatglm", own_code)]:
        folder = configs.write_config(tmp_path, {"architectures": [name], "model_type": kind} | more)
        assert Finder(resolve({"model": folder})).declared.pooler is None


@pytest.mark.parametrize(
    ("name", "notice", "pooling"),
    [
        ("Qwen3-Embedding-0.6B", "By its name this is an embedding model", "embed"),
        ("Qwen3-Reranker-0.6B", "By its name this is a reranker", "classify"),
        ("embedding/Qwen3-0.6B", "", "embed"),
    ],
)
def test_a_name_alone_gets_a_notice(tmp_path, name, notice, pooling):
    plan = planned(tmp_path / name, QWEN)
    assert described(plan) == "generates"
    assert [own.partition(",")[0] for own in plan.notices if "By its name" in own] == [notice] * bool(notice)
    assert planned(tmp_path / name, QWEN, runner="pooling").model.pooling.task == pooling


def test_weights_without_an_output_layer_only_pool(tiny, tmp_path):
    bare = {name[6:]: tensor for name, tensor in checkpoints.read_tensors(tiny).items() if name != "lm_head.weight"}
    folder = checkpoints.rewrite(tiny, tmp_path / "bare", bare)
    config = json.loads((folder / "config.json").read_text())
    with pytest.raises(StartError, match="saved without an output layer"):
        planned(folder, config)
    assert described(planned(folder, config, runner="pooling")) == "embed lasttoken normalized"


def test_a_length_that_no_step_can_hold_is_the_fix(tmp_path):
    with pytest.raises(StartError) as refusal:
        planned(tmp_path, QWEN | {"is_causal": False, "max_position_embeddings": 2**30})
    assert refusal.value.fixes[0].startswith("lower --max-model-len")
