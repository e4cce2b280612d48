"""The routes that rerank, score and classify, and their responses."""

from collections.abc import Sequence

from tailrace_gateway.apis.base import JsonAPI
from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.apis.openai.api import OPENAI
from tailrace_gateway.apis.openai.responses import OpenAIWriter
from tailrace_gateway.apis.scoring.requests import API_NAME, ClassifyBody, RerankBody, ScoreBody
from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.output.delta import Delta
from tailrace_gateway.frontend.output.scores import label_of, ranked, scores_of


class ScoringWriter(OpenAIWriter):
    def __init__(self, call: Call) -> None:
        self._route = call.writer.options["route"]
        super().__init__(call, id_prefix=self._route, object_name="list")

    def whole(self, choices: Sequence[Delta]) -> Json:
        response = {**self._header, "usage": self._usage_json()}
        if self._route == "classify":
            return response | {"data": [self._classification(choice) for choice in choices]}
        scores = scores_of(self.call, choices)
        if self._route == "rerank":
            return response | {"results": self._results(scores)}
        data = [
            {"object": "score", "index": index, "score": each} for index, each in enumerate(scores)
        ]
        return response | {"data": data}

    def _classification(self, choice: Delta) -> Json:
        return {
            "index": choice.index,
            "label": label_of(self.call, choice),
            "probs": list(choice.embedding),
            "num_classes": len(choice.embedding),
        }

    def _results(self, scores: list[float]) -> list[Json]:
        options = self.call.writer.options
        results = []
        for index in ranked(scores, options["top_n"]):
            result: Json = {"index": index, "relevance_score": scores[index]}
            if options["documents"]:
                result["document"] = {"text": options["documents"][index]}
            results.append(result)
        return results


SCORING = JsonAPI(
    name=API_NAME,
    routes={
        "/rerank": RerankBody,
        "/v1/rerank": RerankBody,
        "/v2/rerank": RerankBody,
        "/score": ScoreBody,
        "/v1/score": ScoreBody,
        "/classify": ClassifyBody,
    },
    make_writer=ScoringWriter,
    error_body=OPENAI.error_body,
    encode_event=OPENAI.encode_event,
)
