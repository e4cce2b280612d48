"""What a gateway's /health says."""

from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.frontend.catalog import Catalog, Model
from tailrace_shared.errors import UnavailableError


def readiness(catalog: Catalog, problem: str | None = None) -> tuple[bool, Json]:
    """One model without engines must not take the gateway, and the others, out of service."""
    ready = list(map(catalog.is_ready, catalog.models))
    status = "ok" if all(ready) else "degraded" if any(ready) else "unavailable"
    models = {model.names[0]: model_health(catalog, model) for model in catalog.models}
    if problem:
        return False, {"status": "unavailable", "error": problem, "models": models}
    return any(ready), {"status": status, "models": models}


def model_health(catalog: Catalog, model: Model) -> Json:
    try:
        engines = catalog.engines(model)
    except UnavailableError as error:
        return {"engines": [], "error": error.message}
    return {
        "engines": [
            {
                "id": engine.engine_id,
                "partitions": list(engine.request_partitions),
                "stalled": engine.load.stalled,
                "running": engine.load.running,
                "waiting": engine.load.waiting,
                "kv_cache_usage": engine.load.kv_cache_usage,
                "fingerprint": engine.card.fingerprint or None,
                "max_model_len": engine.card.max_model_len,
                "adapters": list(engine.card.adapters),
            }
            for engine in engines
        ],
        "engines_differ_in": catalog.differences(model),
    }
