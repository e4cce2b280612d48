"""What a gateway's /health says."""

from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.frontend.catalog import Catalog, Model
from tailrace_gateway.http.base import Readiness
from tailrace_shared.errors import UnavailableError


def readiness(catalog: Catalog, problem: str | None = None) -> Readiness:
    """The gateway is ready if any model can be served, unless it has a `problem` of its own.

    So one model without engines does not take the other models out of service.
    """
    models = {model.names[0]: model_health(catalog, model) for model in catalog.models}
    if problem:
        report = {"status": "unavailable", "error": problem, "models": models}
        return Readiness(is_ready=False, report=report)
    ready = [catalog.is_ready(model) for model in catalog.models]
    if all(ready):
        status = "ok"
    elif any(ready):
        status = "degraded"
    else:
        status = "unavailable"
    return Readiness(is_ready=any(ready), report={"status": status, "models": models})


def model_health(catalog: Catalog, model: Model) -> Json:
    try:
        engines = catalog.engines(model)
    except UnavailableError as error:
        return {"engines": [], "error": error.message}
    return {
        "generates": not any(engine.card.embeds for engine in engines),
        "engines": [
            {
                "id": engine.engine_id,
                "partitions": list(engine.request_partitions),
                "stalled": engine.load.stalled,
                "running": engine.load.running,
                "waiting": engine.load.waiting,
                "backlog": engine.load.backlog,
                "prompt_tokens": engine.load.prompt_tokens,
                "cached_tokens": engine.load.cached_tokens,
                "generated_tokens": engine.load.generated_tokens,
                "failovers": engine.load.failovers,
                "core_restarts": engine.load.core_restarts,
                "kv_cache_usage": engine.load.kv_cache_usage,
                "fingerprint": engine.card.fingerprint or None,
                "max_model_len": engine.card.max_model_len,
                "adapters": list(engine.card.adapters),
            }
            for engine in engines
        ],
        "engines_differ_in": catalog.differences(model),
    }
