"""The compose file and the Kubernetes manifests agree with each other, and with the command."""

import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import typer
import yaml

from tailrace.cli import app

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
MANIFESTS = {
    manifest["kind"]: manifest
    for path in (ROOT / "ops" / "kubernetes").iterdir()
    for manifest in yaml.safe_load_all(path.read_text())
}
SCALER = MANIFESTS["ScaledObject"]
TRIGGERS = [trigger["metadata"] for trigger in SCALER["spec"]["triggers"]]
GATEWAY_POD = MANIFESTS["StatefulSet"]["spec"]["template"]["spec"]


def flags_of(command):
    parameters = typer.main.get_command(app).commands[command].params
    return {name: parameter for parameter in parameters for name in parameter.opts}


@pytest.mark.parametrize("name", SERVICES)
def test_every_compose_service_is_restarted(name):
    assert SERVICES[name]["restart"] == "unless-stopped"


@pytest.mark.parametrize("trigger", TRIGGERS)
def test_keda_can_reach_prometheus_from_its_own_namespace(trigger):
    assert re.fullmatch(r"[\w-]+\.[\w-]+\.svc", urlsplit(trigger["serverAddress"]).hostname)


@pytest.mark.parametrize("trigger", TRIGGERS)
def test_the_scaler_counts_only_this_deployments_engines(trigger):
    monitor = MANIFESTS["PodMonitor"]
    # Without these two, it takes only its namespace's pods, and names the job for itself.
    assert not monitor["spec"].keys() & {"namespaceSelector", "jobLabel"}
    job = f"{SCALER['metadata']['namespace']}/{monitor['metadata']['name']}"
    selectors = re.findall(r"(?:vllm|tailrace):\w+(\{.*?\})?", trigger["query"])
    assert set(selectors) == {f'{{job="{job}"}}'}
    assert trigger["ignoreNullValues"] == "false"


def test_the_scaled_engines_are_scraped_and_can_each_have_a_partition():
    engines = MANIFESTS["Deployment"]
    assert SCALER["spec"]["scaleTargetRef"]["name"] == engines["metadata"]["name"]
    assert "replicas" not in engines["spec"]  # each `kubectl apply` would undo the scaling
    selected = MANIFESTS["PodMonitor"]["spec"]["selector"]["matchLabels"]
    assert selected.items() <= engines["spec"]["template"]["metadata"]["labels"].items()
    assert SCALER["spec"]["maxReplicaCount"] == flags_of("engine")["--request-partitions"].default


def test_the_files_use_only_flags_and_variables_that_exist():
    flags = flags_of("gateway")
    [container] = GATEWAY_POD["containers"]
    for command, *arguments in container["args"], SERVICES["gateway"]["command"]:
        assert command == "gateway"
        assert {argument.partition("=")[0] for argument in arguments} <= flags.keys()
    variables = [*MANIFESTS["ConfigMap"]["data"], *SERVICES["gateway"]["environment"]]
    ours = {name for name in variables if name.startswith("TAILRACE_")}
    assert ours <= {parameter.envvar for parameter in flags.values()}


def test_a_gateway_is_not_killed_while_it_drains():
    draining = flags_of("gateway")["--shutdown-timeout"].default
    [container] = GATEWAY_POD["containers"]
    _, pause = container["lifecycle"]["preStop"]["exec"]["command"]
    assert GATEWAY_POD["terminationGracePeriodSeconds"] > int(pause) + draining
    assert int(SERVICES["gateway"]["stop_grace_period"].removesuffix("s")) > draining
