"""Runs Diffusers' flash-attn backends on ckdsl, with no change to Diffusers. It needs `pip install diffusers`."""

import torch

import ckdsl.flash_attn

ckdsl.flash_attn.install()  # before anything imports flash_attn

from diffusers import FluxTransformer2DModel  # noqa: E402

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
sizes = {"attention_head_dim": 64, "num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
model = FluxTransformer2DModel(in_channels=8, num_layers=1, num_single_layers=1, axes_dims_rope=(16, 24, 24), **sizes)
inputs = {
    "hidden_states": torch.randn(2, 64, 8),
    "encoder_hidden_states": torch.randn(2, 10, 32),
    "pooled_projections": torch.randn(2, 32),
    "timestep": torch.rand(2),
    "img_ids": torch.rand(64, 3) * 8,
    "txt_ids": torch.zeros(10, 3),
}
model, inputs = model.to(device, torch.float16), {name: x.to(device, torch.float16) for name, x in inputs.items()}


def result_and_gradient(backend: str) -> torch.Tensor:
    model.set_attention_backend(backend)
    sample = model(**inputs).sample
    (gradient,) = torch.autograd.grad(sample.square().mean(), model.x_embedder.weight)
    return torch.cat([sample.detach().flatten(), gradient.flatten()]).float()


expected = result_and_gradient("native")
for backend in ("flash", "flash_varlen"):
    error = (result_and_gradient(backend) - expected).norm() / expected.norm()
    print(f"{backend} differs by {error:.1e} from torch's attention")
    assert error < 3e-3
