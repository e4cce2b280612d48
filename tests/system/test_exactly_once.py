"""A short form of `make chaos`'s second half."""

from tests.load import exactly_once


async def test_each_record_and_job_has_one_result_through_faults(tmp_path, tiny):
    faults = ["freeze gateway", "kill gateway", "kill broker", "kill engine"]
    await exactly_once.run(
        tmp_path, tiny, faults=faults, brokers=1, num_records=1200, num_jobs=400, seed=0
    )
