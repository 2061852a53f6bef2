"""The routes that score queries against documents: /score, and /rerank as Cohere and Jina have it."""

from typing import Any

import numpy as np

from firstlight.engine.delta import Delta
from firstlight.errors import RequestError
from firstlight.frontend.pooling.call import Scoring, text_of
from firstlight.frontend.pooling.results import Postprocessor
from firstlight.frontend.turns import checkpoint
from firstlight.server.parsing import convert
from firstlight.server.pooling.exchange import ENTRY_BYTES, PoolingExchange
from firstlight.server.pooling.protocol import PairsBody, RerankBody, ScoreBody, Texts, first_given
from firstlight.server.replies import Json, written
from firstlight.server.service import Service

SPELLINGS = [("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")]


def _listed(given: Texts) -> list[Any]:
    return given if isinstance(given, list) else [given]


class _Pairs(PoolingExchange):
    def texts(self, given: Texts, name: str) -> list[str]:
        self.check_count(len(items := _listed(given)), name)
        return [text_of(item, f"{name}[{index}]") for index, item in enumerate(items)]

    def score(self, body: PairsBody, queries: list[str], documents: list[str]) -> None:
        postprocess = Postprocessor(self.pooling, None, first_given(body.use_activation, body.activation))
        self._scoring = Scoring(queries, documents, postprocess)
        self.add(self._scoring.prompts(self._service.intake, self._service.settings, body.options()), "documents")


class Scores(_Pairs):
    def __init__(self, service: Service, fields: Json, request_id: str) -> None:
        body = convert(fields, ScoreBody)
        super().__init__(service, body, "score", "score", request_id)
        given = {name for names in SPELLINGS for name in names if getattr(body, name) is not None}
        if not (names := next((names for names in SPELLINGS if set(names) == given), None)):
            spellings = "; ".join(map(" and ".join, SPELLINGS))
            raise RequestError(f"The request needs one of these pairs of fields: {spellings}.", "queries")
        self.score(body, *(self.texts(getattr(body, name), name) for name in names))

    def reply(self, deltas: list[Delta]) -> Json:
        scores = self._scoring.scores(self.vectors(deltas)).tolist()
        return self.listing([{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)])


def _ranked_text(document: Any, names: list[str]) -> Any:
    """The text that is scored: for Cohere's rank_fields, a line for each of them, in their order."""
    checkpoint()
    if not isinstance(document, dict) or names == ["text"]:
        return document
    if not (lines := [f"{name}: {document[name]}" for name in names if document.get(name) is not None]):
        raise RequestError("A document has none of the rank_fields.", "rank_fields")
    return "\n".join(lines)


class Ranking(_Pairs):
    def __init__(self, service: Service, fields: Json, request_id: str) -> None:
        body = self._body = convert(fields, RerankBody)
        super().__init__(service, body, "score", "rerank", request_id)
        self.check_count(len(documents := _listed(body.documents)), "documents")
        names = list(dict.fromkeys(body.rank_fields or ["text"]))
        self._texts = self.texts([_ranked_text(document, names) for document in documents], "documents")
        self._document_bytes = sum(map(len, self._texts)) // len(self._texts)
        self.score(body, [text_of(body.query, "query")], self._texts)

    def size_of(self, delta: Delta) -> int:
        return ENTRY_BYTES + self._document_bytes

    def reply(self, deltas: list[Delta]) -> Json:
        body, scores, results = self._body, self._scoring.scores(self.vectors(deltas)), []
        for index in np.argsort(-scores, kind="stable")[: body.top_n or body.top_k or None].tolist():
            result: Json = {"index": index, "relevance_score": float(scores[index])}
            if body.return_documents is not False:
                sent = _listed(body.documents)[index]
                result["document"] = {"text": self._texts[index]} | (sent if isinstance(sent, dict) else {})
            results.append(written(result))
        return {"id": self.id, "model": self.model_name, "usage": self.usage, "results": results}
