"""LoRA on a quantised base, on GPUs."""

import pytest
import simulated_cuda
from grids import assert_near
from language_models import batch
from oracle import gradients_of
from quantized_models import loaded, piped, save_base, with_lora

pytest.importorskip("bitsandbytes")
pytest.importorskip("torchao")
real = pytest.mark.skipif(simulated_cuda.is_active(), reason="bitsandbytes needs its own CUDA kernels")


@pytest.mark.parametrize("options", [{"recompute": "offload"}, {"cuda_graphs": True}], ids=str)
@pytest.mark.parametrize("method", ["torchao", pytest.param("nf4", marks=real)])
def test_it_matches_the_unsplit_model_on_a_gpu(tmp_path, method, options):
    model, arguments = with_lora(loaded(save_base(tmp_path), method)), batch()
    with piped(model, device="cuda", **options) as pipe:
        model.cuda()  # watching the original must not prevent this
        loss = model(**{name: value.cuda() for name, value in arguments.items()}).loss
        expected = {name: gradient.cpu() for name, gradient in gradients_of(model, loss).items()}
        for _ in range(4):
            pipe.zero_grad()
            assert pipe.forward_backward(**arguments).loss == pytest.approx(loss.item(), rel=5e-5)
            assert_near(pipe.gradients(), expected, 5e-5)
