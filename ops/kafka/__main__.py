"""`python -m ops.kafka PORT` runs one node in the foreground, and keeps its data for next time."""

import contextlib
import signal
import sys

from ops.kafka.cluster import Cluster
from ops.kafka.toolchain import TOOLS, KafkaSetupError


def run(port: int) -> None:
    folder = TOOLS / f"kafka-data-{port}"
    with Cluster(folder, [port]) as cluster:
        [node] = cluster.nodes
        print(f"Kafka is on {cluster.address}, with its data and log in {folder}", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            if node.process and node.process.wait():
                raise KafkaSetupError(f"Kafka stopped: see {node.log}")
        node.stop(kill=False)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if len(sys.argv) != 2 or not sys.argv[1].isdigit() or not 0 < int(sys.argv[1]) < 2**16:
        sys.exit("kafka: give one port, from 1 to 65535")
    try:
        run(int(sys.argv[1]))
    except KafkaSetupError as error:
        sys.exit(f"kafka: {error}")
