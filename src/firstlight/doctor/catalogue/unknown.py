"""A failure whose cause is not in the text."""

from firstlight.doctor.catalogue.entry import Entry, fix
from firstlight.doctor.finding import Text
from firstlight.errors import Cause

ENTRIES = (
    Entry(
        Cause.UNKNOWN,
        Text(
            "It failed, but the text shows no cause that the doctor knows.",
            "启动失败了，但文本中没有 doctor 能识别的原因。",
        ),
        signs=(),
        fixes=(
            fix(
                "Paste the whole output, from the command to the end: add `2>&1 | tee start.log`, "
                "or use `docker logs NAME 2>&1`. The cause is usually a worker's first error, "
                "well above the last traceback.",
                "请粘贴从命令到结尾的完整输出：在命令后加 `2>&1 | tee start.log`，或使用 `docker logs NAME 2>&1`。"
                "原因通常是 worker 的第一个错误，位于最后一段回溯之前。",
            ),
            fix(
                "A missing operator follows a failed import. Paste the output of `python -c 'import vllm._C'`.",
                "算子缺失通常源于更早的导入失败。请粘贴 `python -c 'import vllm._C'` 的输出。",
                lambda v: v.shows("_OpNamespace"),
            ),
            fix(
                "If no worker printed an error, start with VLLM_LOGGING_LEVEL=DEBUG, and paste `dmesg | tail` too.",
                "如果没有任何 worker 报错，请设置 VLLM_LOGGING_LEVEL=DEBUG 启动，并一并粘贴 `dmesg | tail`。",
            ),
            fix(
                "Run `firstlight doctor --python PATH` on that environment, and paste its report.",
                "对该环境运行 `firstlight doctor --python PATH`，并粘贴报告。",
            ),
        ),
        source="vLLM's troubleshooting guide",
    ),
)
