"""Small models with random weights, against Transformers' eager attention."""

import random

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModel, AutoModelForCausalLM
from transformers import masking_utils as masks

import ckdsl
import ckdsl.torch
from torch_support import devices, needs_cuda

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
DECODER = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 16, "bos_token_id": 1, "eos_token_id": None}
DECODERS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 5},
    "gemma2": DECODER | {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": DECODER | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def models(kind, device="cpu", auto=AutoModelForCausalLM, arch=None, **settings):
    """One set of weights, under ckdsl and under eager attention. They are large, so that scores are far from equal."""
    for implementation in (ckdsl.torch.register_with_transformers(arch=arch), "eager"):
        config = AutoConfig.for_model(kind, **SIZES | {"initializer_range": 0.3} | DECODERS.get(kind, {}) | settings)
        torch.manual_seed(0)
        yield auto.from_config(config, attn_implementation=implementation).to(device).eval()


def batch(device="cpu", padding=None):
    tokens = torch.randint(2, 64, (2, 12), generator=torch.Generator().manual_seed(0)).to(device)
    mask = torch.ones_like(tokens)
    if padding:
        mask[0, padding] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def assert_same(pair):
    ours, theirs = pair
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def generated(model, inputs, **options):
    options |= {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    return torch.stack(model.generate(**inputs, **options).logits)


@devices
@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize(("padding", "cache"), [(None, "dynamic"), (slice(4), "dynamic"), (None, "static")])
def test_generation(device, kind, padding, cache):
    options = {"cache_implementation": cache, "disable_compile": True}
    assert_same(generated(model, batch(device, padding), **options) for model in models(kind, device))


@pytest.mark.slow
def test_generation_in_the_emulator(monkeypatch):
    calls, attention = [], ckdsl.attention
    monkeypatch.setattr(ckdsl, "attention", lambda **given: (calls.append(given), attention(**given)))
    assert_same(generated(model, batch(padding=slice(4))) for model in models("llama", arch="gfx942"))
    assert [(call["arch"], "keys_fn" in call) for call in calls] == [("gfx942", True)] * 8


@needs_cuda
def test_compiled_generation():
    ours, theirs = models("llama", "cuda")
    inputs = batch("cuda", slice(4))
    assert_same([generated(ours, inputs, cache_implementation="static"), generated(theirs, inputs)])


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_every_gradient(kind):
    inputs = batch(padding=slice(9, None))
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    gradients = [
        torch.autograd.grad(model(**inputs, labels=labels).loss, [*model.parameters()]) for model in models(kind)
    ]
    for pair in zip(*gradients, strict=True):
        assert_same(pair)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("bloom", {}), ("bigbird_pegasus", {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.3})],
)
def test_models_written_for_eager_attention_alone(kind, settings):
    """One adds the mask to its own scores, and the other does not say that it is causal."""
    assert_same(model(**batch()).logits for model in models(kind, **settings))


def test_a_sink_for_each_row():
    q, k, v = torch.randn(3, 2, 2, 6, 16).unbind()
    sinks = torch.randn(2, 2, 6, 1)
    attend = AttentionInterface()[ckdsl.torch.register_with_transformers()]
    expected = torch.cat([q @ k.mT / 4, sinks], -1).softmax(-1)[..., :-1] @ v
    assert_same([attend(None, q, k, v, None, is_causal=False, sinks=sinks)[0], expected.transpose(1, 2)])


def test_a_prompt_in_two_parts():
    def second_part(model):
        first, second = batch()["input_ids"].split([7, 5], 1)
        return model(second, cache=model(first).cache).logits

    assert_same(map(second_part, models("llama")))


def test_packed_sequences_and_a_mask_of_your_own():
    tokens, positions = batch()["input_ids"], torch.tensor([[*range(5), *range(7)]] * 2)
    assert_same(model(tokens, position_ids=positions, use_cache=False).logits for model in models("llama"))
    mask = torch.randn(2, 1, 12, 12)
    assert_same(model(tokens, attention_mask=mask).logits for model in models("llama"))


@pytest.mark.parametrize("padding", [None, slice(8, None)])
def test_encoders_and_cross_attention(padding):
    inputs = batch(padding=padding)
    assert_same(model(**inputs).last_hidden_state for model in models("bert", auto=AutoModel, intermediate_size=32))
    inputs["decoder_input_ids"] = inputs["input_ids"][:, :5]
    pair = models("t5", auto=AutoModel, d_kv=16, d_ff=32, num_decoder_layers=1)
    assert_same(model(**inputs).last_hidden_state for model in pair)


def test_a_compiled_model_is_one_graph():
    ours, theirs = models("gemma2")
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert_same(model(**batch(padding=slice(9, None))).logits for model in (compiled, theirs))


def test_an_unknown_arch():
    with pytest.raises(ckdsl.ArgumentError, match="gfx942"):
        ckdsl.torch.register_with_transformers(arch="mi300")


def test_a_decoder_that_says_it_is_not_causal_still_is():
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in [("layers", 1), ("ffn_dim", 32)]}
    sizes |= {"decoder_attention_heads": 2, "block_size": 4, "num_global_tokens": 2, "init_std": 0.3}
    inputs = batch() | {"decoder_input_ids": batch()["input_ids"][:, :5]}
    assert_same(model(**inputs).last_hidden_state for model in models("pegasus_x", auto=AutoModel, **sizes))


def test_a_model_that_runs_its_own_attention_gets_no_mask_where_eager_gets_none():
    settings = {"prediction_length": 4, "context_length": 8, "label_length": 4, "lags_sequence": [1, 2]}
    inputs = {"past_values": torch.randn(2, 10), "future_values": torch.randn(2, 4)}
    inputs |= {"past_time_features": torch.randn(2, 10, 1), "future_time_features": torch.randn(2, 4, 1)}
    pair = models("autoformer", auto=AutoModel, num_time_features=1, **settings)
    assert_same(model(**inputs, past_observed_mask=torch.ones(2, 10)).last_hidden_state for model in pair)


@devices
@pytest.mark.parametrize("kind", DECODERS)
def test_documents_that_only_prefix_sums_divide(device, kind):
    ours, theirs = models(kind, device)
    tokens = batch(device)["input_ids"][:1]
    starts = torch.tensor([0, 8, 12], dtype=torch.int32, device=device)
    positions = torch.tensor([[*range(8), *range(4)]], device=device)
    got = ours(
        tokens, position_ids=positions, cu_seq_lens_q=starts, cu_seq_lens_k=starts, max_length_q=8, max_length_k=8
    )
    assert_same([got.logits, torch.cat([theirs(part).logits for part in tokens.split([8, 4], 1)], 1)])


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        sizes = [x.untyped_storage().nbytes() // x.itemsize for x in tree_leaves(result) if type(x) is torch.Tensor]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("kind", ["mistral", "llama4_text"])
@pytest.mark.parametrize("form", ["padded", "packed", "packed twice", "plain"])
def test_no_mask_is_square(kind, form):
    length, settings = 300, DECODER | {"attention_chunk_size": 70, "num_local_experts": 1, "intermediate_size_mlp": 32}
    tokens = torch.randint(2, 64, (1, length), generator=torch.Generator().manual_seed(0))
    packed, starts = {"position_ids": torch.tensor([[*range(110), *range(190)]])}, torch.tensor([0, 110, 300])
    inputs = {
        "padded": {"attention_mask": (torch.arange(length) % 100 > 9)[None]},
        "packed": packed,
        "packed twice": packed | {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts},
        "plain": {},
    }[form]
    real = inputs.get("attention_mask", tokens > 0)

    def run(model):
        logits = model(tokens, **inputs, use_cache=False).logits[real]
        return torch.cat(
            [logits.flatten(), torch.autograd.grad(logits.sum(), model.model.embed_tokens.weight)[0].flatten()]
        )

    ours, theirs = models(kind, **settings)
    with LargestTensor() as largest:
        got = run(ours)
    assert 0 < largest.elements < length**2 / 2
    assert_same([got, run(theirs)])


@pytest.mark.parametrize("seed", range(40))
def test_a_compact_mask_means_what_the_square_one_does(seed):
    draw, name = random.Random(seed), ckdsl.torch.register_with_transformers()
    torch.manual_seed(seed)
    is_packed = draw.random() < 0.3
    queries, past, spare = (
        draw.randint(1, 20),
        *((0, 0) if is_packed else (draw.choice([0, 9]), draw.choice([0, 0, 5]))),
    )
    dropped = draw.choice([0, past // 2])
    keys, width = past - dropped + queries + spare, draw.randint(1, 8)
    function = draw.choice(
        [
            masks.causal_mask_function,
            masks.bidirectional_mask_function,
            masks.sliding_window_causal_mask_function(width),
            masks.sliding_window_bidirectional_mask_function(width),
            masks.chunked_causal_mask_function(width, torch.tensor([0, 3])),
        ]
    )
    if is_packed:
        positions = torch.stack([torch.arange(queries) % 7, (torch.arange(queries) + 2) % 11])
        documents = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(1)
        function = masks.remap_positions_for_packed_sequence(function, positions)
        function = masks.and_masks(function, masks.packed_sequence_mask_function(documents))
    given = {"batch_size": 2, "q_length": queries, "kv_length": keys, "kv_offset": dropped, "mask_function": function}
    given |= {"q_offset": torch.tensor(past) if spare else past, "allow_is_causal_skip": False}
    given["attention_mask"] = draw.choice([None, torch.rand(2, past + queries) < 0.8])
    square, compact = (
        masks.sdpa_mask(**given),
        # The kind of mask depends on the config's models, so one must be loaded.
        AttentionMaskInterface()[name](**given, config=transformers.LlamaModel.config_class()),
    )
    assert type(compact) is not torch.Tensor or spare
    assert torch.equal(~compact, ~square)
    q, k, v = torch.randn(2, 2, queries, 16), *torch.randn(2, 2, 1, keys, 16)
    starts = torch.tensor([0, 1, queries, 2 * queries]), torch.tensor([0, 1, keys, 2 * keys])
    options = dict(zip(("cu_seq_lens_q", "cu_seq_lens_k"), starts, strict=True)) if draw.random() < 0.3 else {}
    assert torch.allclose(
        *(AttentionInterface()[name](None, q, k, v, x, **options)[0] for x in (compact, square)), atol=1e-5
    )


def test_a_compiled_model_keeps_its_mask_compact(monkeypatch):
    calls, attention = [], ckdsl.attention
    monkeypatch.setattr(ckdsl, "attention", lambda **given: (calls.append(given), attention(**given)))
    ours, theirs = models("mistral", num_hidden_layers=1)
    inputs = {
        "input_ids": batch()["input_ids"],
        "position_ids": torch.tensor([[*range(5), *range(7)]]),
        "use_cache": False,
    }
    assert_same(model(**inputs).logits for model in (torch.compile(ours, fullgraph=True, backend="aot_eager"), theirs))
    assert [(call["window"], list(call["keys_fn"].arguments)) for call in calls] == [((4, 0), ["runs"])]


@devices
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_continuous_batching(device, kind, monkeypatch):
    calls, paged = [], ckdsl.attention_paged
    monkeypatch.setattr(ckdsl, "attention_paged", lambda **given: (calls.append(given), paged(**given)))
    ours, theirs = models(kind, device)
    prompts = [batch()["input_ids"][0, :length].tolist() for length in (12, 3, 7)]
    sampling = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(num_blocks=32, page_size=16, max_batch_tokens=16)
    results = ours.generate_batch(prompts, sampling, batching, progress_bar=False)
    got = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    for prompt in prompts:
        assert got[tuple(prompt)] == theirs.generate(torch.tensor([prompt], device=device), sampling)[0, -6:].tolist()
    assert bool(calls) == (kind == "llama")  # Transformers has no block table for a sliding window


@needs_cuda
def test_128k_packed_tokens_take_memory_in_proportion():
    sizes = {"hidden_size": 512, "num_attention_heads": 4, "head_dim": 128, "sliding_window": 4096}
    model = next(models("mistral", "cuda", AutoModel, **sizes, initializer_range=0.05)).bfloat16()
    peaks = []
    for length in (1 << 15, 1 << 16, 1 << 17):
        lengths = [length // 2 - 700, 700, length // 8, 3 * length // 8]
        positions = torch.cat([torch.arange(n, device="cuda") for n in lengths])[None]
        tokens = torch.randint(2, 64, positions.shape, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        states = model(tokens, position_ids=positions, use_cache=False).last_hidden_state
        states.square().mean().backward()
        peaks.append(torch.cuda.max_memory_allocated() - before)
        got, states = states.detach().split(lengths, 1)[1].clone(), None
    print("peak MiB:", [peak >> 20 for peak in peaks])
    assert peaks[2] < 2.1 * peaks[1] < 2.1**2 * peaks[0]
    model.set_attn_implementation("sdpa")
    alone = model(tokens.split(lengths, 1)[1]).last_hidden_state
    assert (got - alone).norm() < 0.05 * alone.norm()
