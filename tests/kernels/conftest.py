import _tailrace_cpu
import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def one_torch_thread():
    """On small tensors, torch's threads mostly wait for cores that other tests are using."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=_tailrace_cpu.instruction_sets())
def instruction_set(request):
    return request.param
