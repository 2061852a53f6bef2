"""What each kind of model can be asked, and what a caller who asks for something else is told."""

from firstlight.config.pooling import Pooling
from firstlight.errors import RequestError

USES = {
    "an embedding model": "/v1/embeddings or LLM.embed",
    "a reranker": "/v1/rerank, /score or LLM.score",
    "a classifier": "/classify or LLM.classify",
}
# By task: what a model without it cannot do, and the kind of model that can.
NEEDS = {
    "embed": ("makes no embeddings", "an embedding model, such as sentence-transformers/all-MiniLM-L6-v2"),
    "score": ("does not score pairs of texts", "a reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2"),
    "classify": ("does not classify", "a model for sequence classification"),
}


def require_generation(pooling: Pooling | None) -> None:
    if pooling:
        uses = f"Use {USES[pooling.title]} with it, and serve a chat model beside it for this request."
        uses += (
            " To read its logits for yes and no yourself, start it with --runner generate." if pooling.answers else ""
        )
        raise RequestError(f"This model is {pooling.title}, and generates no text. {uses}", "model")


def require_task(pooling: Pooling | None, task: str | None) -> Pooling:
    """Refuses a model that cannot do the task. None stands for whichever pooling task the model has."""
    if task is not None and task not in NEEDS:
        one = "firstlight makes one vector of an input, and none for each token"
        raise RequestError(f"The task {task!r:.40} is not supported: {one}. Use embed or classify.", "task")
    lack, other = NEEDS[task or "embed"]
    if pooling is None:
        converted = "If this one was trained for that, start it with --runner pooling."
        raise RequestError(f"This model generates text, and {lack}. Serve {other}. {converted}", "model")
    if task in (None, pooling.task) or (task == "score" and (pooling.task == "embed" or pooling.width == 1)):
        return pooling
    uses = f"Use {USES[pooling.title]} with it, or serve {other}."
    raise RequestError(f"This model is {pooling.title}, and {lack}. {uses}", "model")
