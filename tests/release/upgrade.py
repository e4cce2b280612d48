"""`make upgrade-check`: a release beside the checkout loses nothing and changes nothing."""

import argparse
import asyncio
import contextlib
import json
import signal
import tempfile
from pathlib import Path

from tests.release import builds, samples
from tests.release.builds import CHECKOUT
from tests.release.compare import differences
from tests.release.models import save_models
from tests.release.traffic import BODIES, KINDS, Traffic
from tests.support import kafka
from tests.support.jobs import job
from tests.support.processes import wait_for
from tests.support.streams import undisturbed
from tests.support.telemetry import scrape

LIMIT_SECONDS = 1800
STAGES = "pairs", "rollout", "batch"
PARTITIONS = 4
BATCH_LINES = 600
# Each gateway and engine is replaced once, in an order that makes every kind of mix.
UPGRADE = "engine", "gateway", "killed engine", "gateway"
ROLL_BACK = "gateway", "killed engine", "gateway", "engine"


def report(text):
    print(text, flush=True)


def counts(traffic):
    return ", ".join(f"{traffic.ended[kind]} {kind}" for kind in KINDS)


def metric(engine, name):
    return scrape(f"{builds.engine_url(engine)}/metrics")[name]


async def check_pair(fleet, traffic, gateway_build, engine_build):
    gateway = fleet.gateway(gateway_build)
    fleet.engine(engine_build)
    await asyncio.to_thread(builds.wait_until_serving, gateway)
    traffic.gateways[gateway.url] = gateway_build
    async with traffic.flowing():
        await traffic.check_cancel()
        await traffic.wait_for_more(len(BODIES))
    report(f"gateway of {gateway_build.name}, engine of {engine_build.name}: {counts(traffic)}")


class Rollout:
    """Two gateways and two engines, replaced as Kubernetes does it. The oldest of each is first."""

    def __init__(self, fleet, traffic):
        self.fleet = fleet
        self.traffic = traffic
        self.gateways = []
        self.engines = []
        self.taken_over = 0

    async def run(self, release):
        self.engines = [self.fleet.engine(release) for _ in range(2)]
        for name in "first", "second":
            await self.start_gateway(release, name)
        await self.settle()
        async with self.traffic.flowing():
            await self.traffic.wait_for_more(10)
            await self.roll(CHECKOUT, UPGRADE)
            await self.roll(release, ROLL_BACK)
        report(f"upgrade and roll-back: {counts(self.traffic)}")

    async def roll(self, build, steps):
        self.traffic.resumed_across_builds = 0
        for step in steps:
            if step == "gateway":
                await self.replace_gateway(build)
            else:
                number = signal.SIGKILL if step == "killed engine" else signal.SIGTERM
                await self.replace_engine(build, number)
            await self.traffic.wait_for_more(10)
            report(f"  {step} replaced by one of {build.name}")
        # Without these, the check would pass although nothing crossed between the builds.
        assert self.taken_over, f"no engine of {build.name} took over a running request"
        assert self.traffic.resumed_across_builds, "no stream was resumed on the other build"
        report(
            f"  {self.taken_over} requests were taken from the last engine of the other build, "
            f"and {self.traffic.resumed_across_builds} streams were read from both builds"
        )

    async def start_gateway(self, build, name):
        gateway = self.fleet.gateway(build, f"--gateway-id={name}", "--shutdown-timeout=120")
        await asyncio.to_thread(builds.wait_until_serving, gateway, len(self.engines))
        self.gateways.append((name, gateway))
        self.traffic.gateways[gateway.url] = build

    async def replace_gateway(self, build):
        """Its successor has its name, and so its reply topics."""
        name, gateway = self.gateways.pop(0)
        del self.traffic.gateways[gateway.url]
        gateway.process.terminate()
        await asyncio.to_thread(gateway.process.wait, 150)
        await self.start_gateway(build, name)

    async def replace_engine(self, build, number):
        self.engines.append(self.fleet.engine(build))
        await self.settle()
        engine = self.engines.pop(0)
        before = await asyncio.to_thread(self.failovers)
        await asyncio.to_thread(stop_when_busy, engine, number)
        await self.settle()
        await self.traffic.wait_for_more(5)
        self.taken_over = await asyncio.to_thread(self.failovers) - before

    async def settle(self):
        _, gateway = self.gateways[0]
        await asyncio.to_thread(builds.wait_until_serving, gateway, len(self.engines))
        # Busy cores would take a small machine's CPUs from the next service that starts.
        for engine in self.engines:
            for core in engine.children():
                core.nice(19)

    def failovers(self):
        return round(sum(metric(engine, "tailrace:failovers_total") for engine in self.engines))


def stop_when_busy(engine, number):
    wait_for(lambda: metric(engine, "vllm:num_requests_running") > 2, 120, "a busy engine")
    engine.process.send_signal(number)
    engine.process.wait(60)


def check_batch(release, models):
    lines = models / "batch-input"
    lines.write_bytes(b"\n".join(job(str(index)) for index in range(BATCH_LINES)))
    whole = models / "undisturbed"
    builds.finish(release.run_batch(models, lines, whole))
    for first, second in (release, CHECKOUT), (CHECKOUT, release):
        output = models / f"begun-by-{first.name}"
        output.touch()
        with first.run_batch(models, lines, output) as run:
            wait_for(lambda output=output: b"\n" in output.read_bytes(), 180, "a result")
            run.process.kill()
        begun = output.read_bytes()
        count = begun.count(b"\n")
        assert count < BATCH_LINES, "the run ended before it could be killed"
        builds.finish(second.run_batch(models, lines, output))
        assert output.read_bytes().startswith(begun[: begun.rindex(b"\n")])
        found = differences(results(whole), results(output), ("created", "cached_tokens"))
        assert not found, found[:5]
        report(f"run-batch: {second.name} went on from line {count + 1} of {first.name}'s output")


def results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@contextlib.asynccontextmanager
async def new_fleet(broker, models, want):
    with builds.Fleet(broker, models, PARTITIONS) as fleet:
        async with builds.client() as http:
            yield fleet, Traffic(fleet, want, http)
        letters = await samples.read_records(broker, {f"{fleet.prefix}.dead-letters": 1})
        assert not letters, letters


async def check(release, stages, broker, models):
    with release.start("serve", *builds.engine_flags(models), "--port=0") as server:
        want = await undisturbed(server.url, BODIES)
    if "pairs" in stages:
        for pair in (release, CHECKOUT), (CHECKOUT, release):
            async with new_fleet(broker, models, want) as (fleet, traffic):
                await check_pair(fleet, traffic, *pair)
    if "rollout" in stages:
        async with new_fleet(broker, models, want) as (fleet, traffic):
            await Rollout(fleet, traffic).run(release)
    if "batch" in stages:
        await asyncio.to_thread(check_batch, release, models)
    report("nothing was lost, and nothing differs from an undisturbed run of the release")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    options = parser.parse_args()
    release = builds.Build.of_release(options.release)
    with tempfile.TemporaryDirectory() as scratch, kafka.broker(Path(scratch)) as broker:
        # Large enough that requests are running whenever an engine is stopped.
        models = save_models(Path(scratch), width=256, layers=6)
        asyncio.run(asyncio.wait_for(check(release, options.stages, broker, models), LIMIT_SECONDS))


if __name__ == "__main__":
    main()
