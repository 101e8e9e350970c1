import pytest
import torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny models gain nothing from more, and spinning threads crawl on a busy machine."""
    torch.set_num_threads(1)
