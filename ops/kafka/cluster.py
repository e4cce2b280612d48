"""One or more Kafka nodes on loopback, each both a broker and a controller."""

import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from ops.kafka import toolchain
from ops.kafka.toolchain import KafkaSetupError

HOST = "127.0.0.1"
CLUSTER_ID = "dGFpbHJhY2UtbG9jYWwtMQ"
START_SECONDS = 120
JVM_OPTIONS = "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"
PROPERTIES: Mapping[str, object] = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "auto.create.topics.enable": "false",
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.min.isr": 1,
    "metadata.max.idle.interval.ms": 0,
    "num.network.threads": 1,
    "num.io.threads": 2,
    "background.threads": 2,
    "group.coordinator.threads": 1,
    "log.cleaner.dedupe.buffer.size": 4 << 20,
    "log.index.size.max.bytes": 1 << 20,
}


def free_ports(count: int) -> list[int]:
    holders = [socket.create_server((HOST, 0)) for _ in range(count)]
    ports = [holder.getsockname()[1] for holder in holders]
    for holder in holders:
        holder.close()
    return ports


class Node:
    """One Kafka process. Its data stays in `folder`, so it can be stopped and started again."""

    def __init__(self, folder: Path, port: int, properties: Mapping[str, object]) -> None:
        self.port = port
        self.log = folder / "kafka.log"
        self.format_options: list[str] = []
        self.process: subprocess.Popen[bytes] | None = None
        self._config = folder / "server.properties"
        self._data = folder / "data"
        folder.mkdir(parents=True, exist_ok=True)
        lines = {**properties, "log.dirs": self._data}.items()
        self._config.write_text("".join(f"{name}={value}\n" for name, value in lines))

    def launch(self) -> None:
        try:
            socket.create_server((HOST, self.port)).close()
        except OSError as error:
            raise KafkaSetupError(f"port {self.port} is in use: set KAFKA_PORT") from error
        if not (self._data / "meta.properties").exists():
            tool = "kafka.tools.StorageTool", "format", "-t", CLUSTER_ID, "-c", self._config
            if self._java(*tool, *self.format_options).wait():
                raise KafkaSetupError(f"Kafka could not format its storage: see {self.log}")
        self.process = self._java("kafka.Kafka", self._config)

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.process and self.process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex((HOST, self.port)) == 0:
                    return
            time.sleep(0.05)
        raise KafkaSetupError(f"Kafka did not start: see {self.log}")

    def stop(self, *, kill: bool = True) -> None:
        if not self.process:
            return
        if kill:
            self.process.kill()
        else:
            self.process.terminate()
        self.process.wait()

    def _java(self, *arguments: str | Path) -> subprocess.Popen[bytes]:
        logging = f"-Dlog4j2.configurationFile={toolchain.HERE / 'log4j2.properties'}"
        command = toolchain.java(), *JVM_OPTIONS, logging, "-cp", toolchain.jars() / "*"
        with self.log.open("ab") as log:
            return subprocess.Popen(
                [*command, *arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )


class Cluster:
    """Runs one node on each of `ports`, for the length of a `with` block.

    `listeners` gives a single node more ports, by protocol, as in {"SASL_SSL": 9094}.
    """

    def __init__(
        self,
        folder: Path,
        ports: Sequence[int],
        properties: Mapping[str, object] | None = None,
        listeners: Mapping[str, int] | None = None,
    ) -> None:
        self.address = ",".join(f"{HOST}:{port}" for port in ports)
        controllers = free_ports(len(ports))
        common = {
            **PROPERTIES,
            "controller.quorum.voters": ",".join(
                f"{index}@{HOST}:{port}" for index, port in enumerate(controllers)
            ),
            "offsets.topic.replication.factor": min(3, len(ports)),
            "transaction.state.log.replication.factor": min(3, len(ports)),
            **(properties or {}),
        }
        self.nodes = []
        for index, port in enumerate(ports):
            public = {"PLAINTEXT": port, **(listeners or {})}
            addresses = ",".join(f"{name}://{HOST}:{each}" for name, each in public.items())
            own = {
                "node.id": index,
                "listeners": f"{addresses},CONTROLLER://{HOST}:{controllers[index]}",
                "advertised.listeners": addresses,
                "listener.security.protocol.map": ",".join(
                    ["CONTROLLER:PLAINTEXT", *(f"{name}:{name}" for name in public)]
                ),
            }
            self.nodes.append(Node(folder / f"node-{index}", port, common | own))

    def __enter__(self) -> Self:
        try:
            for node in self.nodes:
                node.launch()
            for node in self.nodes:
                node.wait_until_up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for node in self.nodes:
            node.stop()
