"""Stand-ins for the families that call tools in their own way: a short template, special tokens and replies."""

from dataclasses import dataclass

from support.checkpoints import SPECIAL, write_tokenizer

XML_TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call><function={{ c.function.name }}>"
    "{% for k, v in c.function.arguments | items %}<parameter={{ k }}>{{ v }}</parameter>{% endfor %}"
    "</function></tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n<think>\n{% if enable_thinking is false %}</think>\n{% endif %}"
)
GEMMA_TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}<|turn>{{ m.role }}\n{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}<channel|>"
    "{% endif %}{% for c in m.tool_calls %}<|tool_call>{{ c.function | tojson }}<tool_call|>{% endfor %}"
    "{% for r in m.tool_responses %}<|tool_response>{{ r.name }}={{ r.response }}<tool_response|>{% endfor %}"
    "{{ m.content }}{% if m.content or not m.tool_responses %}<turn|>{% endif %}{% endfor %}"
    "{% if not messages[-1].tool_responses %}<|turn>model\n"
    "{% if enable_thinking is false %}<|channel>thought\n<channel|>{% endif %}{% endif %}"
)
HARMONY_TEMPLATE = (
    "<|start|>system<|message|>Effort {{ reasoning_effort }}."
    "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
    "{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}<|end|>"
    "{% for m in messages if m.role != 'system' %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>{{ m.role }}{% if m.tool_calls %} to={{ m.tool_calls[0].function.name }}<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>{% else %}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


@dataclass(frozen=True)
class Family:
    """`thought` is the reasoning "hm", and `call` asks for the weather in 北京 for 2 days."""

    template: str
    special: list[str]  # the third is the tokenizer's end of sequence
    thought: str
    call: str
    call_end: str
    before_answer: str = ""
    preamble: str = "Looking."

    def write(self, folder):
        write_tokenizer(folder, self.special, self.template)
        return folder

    def answering(self, text):
        return self.thought + self.before_answer + text + self.special[2]


FAMILIES = {
    "xml": Family(
        XML_TEMPLATE,
        SPECIAL,
        "hm\n</think>",
        "<tool_call>\n<function=weather>\n<parameter=city>\n北京\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
        "<|im_end|>",
        preamble="\n\nLooking.\n\n",
    ),
    "gemma": Family(
        GEMMA_TEMPLATE,
        '<bos> <|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response>'.split(),  # noqa: SIM905
        "<|channel>thought\nhm\n<channel|>",
        '<|tool_call>call:weather{city:<|"|>北京<|"|>,days:2}<tool_call|>',
        "<|tool_response>",
    ),
    "harmony": Family(
        HARMONY_TEMPLATE,
        ["<|start|>", "<|end|>", "<|return|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|call|>"],
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant",
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "北京", "days": 2}',
        "<|call|>",
        "<|channel|>final<|message|>",
        "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant",
    ),
}
