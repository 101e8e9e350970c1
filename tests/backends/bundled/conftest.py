import pytest
import torch

no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=no_gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny models gain nothing from more, and spinning threads crawl on a busy machine."""
    torch.set_num_threads(1)
