"""The keywords of `LLM` as an object, for scripts that pass them around."""

import dataclasses
from typing import Any

from tailrace.runtime.background import KEYWORDS
from tailrace.vllm_flags.table import load_table

NAMES = dict.fromkeys(["model", *KEYWORDS, *load_table().flags])

# A field that is None is not set. `LLM` checks the others.
EngineArgs: Any = dataclasses.make_dataclass("EngineArgs", [(name, Any, None) for name in NAMES])
AsyncEngineArgs = EngineArgs
