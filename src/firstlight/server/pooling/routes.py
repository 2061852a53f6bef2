"""The routes of models that pool."""

from firstlight.server.endpoint import Exchange, Post
from firstlight.server.pooling.pairs import Ranking, Scores
from firstlight.server.pooling.protocol import ClassifyBody, CohereEmbedBody, EmbeddingsBody, RerankBody, ScoreBody
from firstlight.server.pooling.vectors import Classification, CohereEmbeddings, Embeddings, Pooled
from firstlight.server.replies import Json
from firstlight.server.service import Service

POSTS = {
    "/v1/embeddings": Post(Embeddings, EmbeddingsBody, "Embed texts."),
    "/v2/embed": Post(CohereEmbeddings, CohereEmbedBody, "Embed texts, in Cohere's format."),
    **dict.fromkeys(
        ["/v1/rerank", "/v2/rerank", "/rerank"], Post(Ranking, RerankBody, "Order documents by how they fit a query.")
    ),
    **dict.fromkeys(["/score", "/v1/score"], Post(Scores, ScoreBody, "Score pairs of a query and a document.")),
    "/classify": Post(Classification, ClassifyBody, "Give each text a probability for each label."),
    "/pooling": Post(Pooled, EmbeddingsBody, "Embed or classify texts, whichever the model does."),
}


def invoke(service: Service, fields: Json, request_id: str) -> Exchange:
    """/invocations: the route that the body and the model suggest."""
    if "query" in fields:
        return Ranking(service, fields, request_id)
    if fields.keys() & {"queries", "text_1", "data_1"}:
        return Scores(service, fields, request_id)
    classifies = service.intake.pooling and service.intake.pooling.task == "classify"
    return (Classification if classifies else Embeddings)(service, fields, request_id)
