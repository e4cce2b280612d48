"""Every use of aiokafka's private attributes and internal modules.

Any release of aiokafka may change these, so pyproject.toml allows only one minor version, and ruff
keeps them out of other files. When raising the version, first run test_compat.py and test_worker.py
in tests/shared/bus/kafka, and tests/system/test_kafka_security.py. Importing this package also
patches aiokafka, as errors.py and renewal.py say.
"""

from tailrace_shared.bus.kafka.client.compat.clients import (
    abandon,
    force_close,
    refresh_metadata,
    try_to_connect,
)
from tailrace_shared.bus.kafka.client.compat.errors import InvalidRecordError
from tailrace_shared.bus.kafka.client.compat.groups import (
    commit_in_generation,
    group_generation,
    new_sticky_assignor,
    tell_assignor_the_generation,
)
from tailrace_shared.bus.kafka.client.compat.header_names import tolerate_invalid_header_names
from tailrace_shared.bus.kafka.client.compat.renewal import RenewingConnection
from tailrace_shared.bus.kafka.client.compat.topic_ids import (
    describe_topic_at_coordinator,
    describe_topics,
)

__all__ = [
    "InvalidRecordError",
    "RenewingConnection",
    "abandon",
    "commit_in_generation",
    "describe_topic_at_coordinator",
    "describe_topics",
    "force_close",
    "group_generation",
    "new_sticky_assignor",
    "refresh_metadata",
    "tell_assignor_the_generation",
    "tolerate_invalid_header_names",
    "try_to_connect",
]
