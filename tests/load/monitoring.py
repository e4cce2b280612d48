"""`python -m tests.load.monitoring`: a real Prometheus answers every query of the dashboard.

It needs `prometheus` and `promtool`.
"""

import contextlib
import json
import math
import subprocess
import tempfile
from pathlib import Path

import httpx

from ops.kafka.cluster import Cluster, free_ports
from tests.support import checkpoints
from tests.support.deployment import Deployment, connect
from tests.support.processes import wait_for

MONITORING = Path(__file__).parents[2] / "ops" / "monitoring"


def main(folder, exits):
    subprocess.run(["promtool", "check", "rules", MONITORING / "alerts.yaml"], check=True)
    cluster = exits.enter_context(Cluster(folder, free_ports(1)))
    model = checkpoints.save(folder / "model", "served")
    fleet = exits.enter_context(Deployment(cluster.address, model))
    gateway = fleet.gateway()
    engine = fleet.engine("--port=0")
    api = connect(gateway, 1)
    address = f"127.0.0.1:{free_ports(1)[0]}"
    targets = [each.says(r"(?:Serving|Metrics) +http://([\d.:]+)")[1] for each in (gateway, engine)]
    job = {
        "job_name": "tailrace",
        "scrape_interval": "1s",
        "static_configs": [{"targets": targets}],
    }
    (folder / "config").write_text(json.dumps({"scrape_configs": [job]}))
    flags = f"--config.file={folder}/config", f"--storage.tsdb.path={folder}/tsdb"
    command = "prometheus", *flags, f"--web.listen-address={address}", "--log.level=error"
    prometheus = exits.enter_context(subprocess.Popen(command))
    exits.callback(prometheus.terminate)

    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    unanswered = {
        target["expr"].replace("$job", "tailrace")
        for panel in panels
        for target in panel["targets"]
    }
    count = len(unanswered)

    def all_are_answered():
        api.ask(prompt="to the sea " * 20)
        with contextlib.suppress(httpx.HTTPError):
            for query in list(unanswered):
                reply = httpx.get(f"http://{address}/api/v1/query", params={"query": query})
                found = reply.raise_for_status().json()["data"]["result"]
                if found and all(math.isfinite(float(each["value"][1])) for each in found):
                    unanswered.remove(query)
        return not unanswered

    wait_for(all_are_answered, 90, unanswered)
    print(f"all {count} queries returned data")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as exits:
        main(Path(scratch), exits)
