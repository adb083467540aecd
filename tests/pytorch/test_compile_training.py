"""The backward graphs of `torch.compile(model, backend="tilewright")`, against eager PyTorch."""

import copy
import functools
import itertools
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tilewright import ops
from tilewright.torch.graph.layers import LAYERS

pytestmark = pytest.mark.usefixtures("untuned")
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
TEXT = {"vocab_size": 100, "use_cache": False}
MODELS = {
    "Llama": ("LlamaForCausalLM", SMALL | TEXT | {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "GPT-2": ("GPT2LMHeadModel", TEXT | {"n_embd": 32, "n_head": 2, "n_layer": 1}),
    "BERT": ("BertForMaskedLM", SMALL | TEXT),
    "T5": (
        "T5ForConditionalGeneration",
        TEXT | {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_heads": 2, "num_layers": 1},
    ),
    "ViT": ("ViTForImageClassification", SMALL | {"image_size": 32, "patch_size": 8}),
    "ResNet": ("ResNetForImageClassification", {"embedding_size": 16, "hidden_sizes": [64, 64], "depths": [1, 1]}),
}


@pytest.fixture(autouse=True)
def forget_graphs(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):  # Llama's layers have some
        yield


def compiled(function, **options):
    return torch.compile(function, backend="tilewright", fullgraph=True, **options)


def tiny(name, device, dropout=0.0):
    kind = getattr(pytest.importorskip("transformers"), MODELS[name][0])
    config = kind.config_class(**MODELS[name][1], decoder_start_token_id=0)
    config.update({key: dropout for key, value in vars(config).items() if "drop" in key and type(value) is float})
    model = kind(config).to(device).train()
    if name == "GPT-2":  # which would otherwise log that it takes this, and so break the graph
        model.loss_type = "ForCausalLM"
    return model


def example(model, batch, length):
    if model.main_input_name == "pixel_values":
        made = {"pixel_values": torch.randn(batch, 3, 32, 32), "labels": torch.randint(2, (batch,))}
    else:
        ids, mask = torch.randint(3, 100, (batch, length)), torch.arange(length) < torch.arange(batch)[:, None] + 5
        made = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    return {name: tensor.to(model.device) for name, tensor in made.items()}


def step(model, inputs, autocast=False):
    model.zero_grad()
    torch.manual_seed(1)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        loss = model(**inputs).loss
    loss.backward()
    return loss, [param.grad for param in model.parameters()], list(model.buffers())


def gradients(function, *inputs):
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    torch.manual_seed(1)
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    weights = [torch.arange(y.numel()).cos().view(y.shape).to(y) for y in results]
    torch.autograd.backward(results, weights)
    return results, [leaf.grad for leaf in leaves]


MODES = "autocast", "dynamic", "checkpoint"
# Each case takes many seconds, so a usual run gives a model one mode.
CASES = (
    itertools.product(MODELS, MODES) if os.environ.get("TILEWRIGHT_TEST_ALL") else zip(MODELS, MODES * 2, strict=True)
)


@pytest.mark.parametrize(("name", "mode"), list(CASES))
@pytest.mark.sampled(1)
def test_a_model_has_pytorchs_loss_gradients_and_statistics(name, mode, device):
    theirs = tiny(name, device.name)
    ours = copy.deepcopy(theirs)
    if mode == "checkpoint":
        blocks = [module for path, module in ours.named_modules() if path.endswith(".0")]
        blocks[0].forward = functools.partial(checkpointed, blocks[0].forward)
    fast = compiled(ours, dynamic=mode == "dynamic")
    for sizes in [(2, 7), (3, 12)][: 1 + (mode == "dynamic")]:
        found, wanted = (step(model, example_for(theirs, sizes), mode == "autocast") for model in (fast, theirs))
        if mode == "autocast":
            ours_flat, theirs_flat = (torch.cat([x.flatten() for x in one[1]]) for one in (found, wanted))
            assert (ours_flat - theirs_flat).norm() < (0.2 if name == "ResNet" else 0.03) * theirs_flat.norm()
            assert_close(found[::2], wanted[::2], rtol=0.01, atol=0.01)
        else:
            assert_close(found, wanted, rtol=1e-3, atol=1e-4)


def example_for(model, sizes):
    torch.manual_seed(sum(sizes))
    return example(model, *sizes)


def checkpointed(function, *args, **kwargs):
    return checkpoint(function, *args, use_reentrant=False, **kwargs)


@pytest.mark.parametrize("name", ["BERT", "T5"])
@pytest.mark.sampled(0)
def test_with_dropout_the_gradient_is_the_slope_of_the_loss(name, device):
    model = tiny(name, device.name, dropout=0.2)
    fast, inputs = compiled(model), example(model, 2, 7)
    loss, grads, _ = step(fast, inputs)
    assert fast(**inputs).loss != loss
    norm, losses = torch.nn.utils.get_total_norm(grads), []
    for distance in (0.002, -0.004):
        for param, grad in zip(model.parameters(), grads, strict=True):
            param.data += distance / norm * grad
        losses.append(step(fast, inputs)[0])
    assert_close((losses[0] - losses[1]) / 0.004, norm, rtol=0.01, atol=0)


def test_a_checkpoint_inside_or_outside_the_graph_repeats_what_was_drawn(device):
    def block(x):
        y = F.dropout(x, 0.5) * torch.rand_like(x) + F.dropout(x, 0.5)
        return F.scaled_dot_product_attention(y, y, y, dropout_p=0.3, is_causal=True).sin()

    x, fast = torch.randn(2, 2, 7, 16, device=device.name), compiled(block)
    wanted = gradients(fast, x)
    assert_close(gradients(compiled(lambda x: checkpointed(block, x)), x), wanted)
    assert_close(gradients(lambda x: checkpoint(fast, x, use_reentrant=True), x), wanted)
    dropped, (grad,) = gradients(compiled(lambda x: F.dropout(x, 0.5)), x)
    assert torch.equal(dropped[0] == 0, grad == 0)
    first, second = compiled(lambda x: (F.dropout(x, 0.5), F.dropout(x, 0.5)))(x.requires_grad_())
    assert 0.4 < ((first == 0) == (second == 0)).float().mean() < 0.6


def test_attention_inside_a_module_stays_whole_and_weights_are_not_copied(device, monkeypatch):
    layer, calls, saved = LAYERS["scaled_dot_product_attention"], [], []
    watched = layer._replace(backward=lambda *args: calls.append(1) or layer.backward(*args))
    monkeypatch.setitem(LAYERS, "scaled_dot_product_attention", watched)
    model = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True).to(device.name)
    x = torch.randn(2, 7, 32, device=device.name)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        found = gradients(compiled(model), x)
    assert_close(found, gradients(model, x), rtol=1e-4, atol=1e-4)
    assert calls
    assert model.linear1.weight.data_ptr() in [x.data_ptr() for x in saved]


def test_attentions_backward_pass_is_deterministic_whenever_pytorch_asks_for_that(monkeypatch):
    backward, asked = ops.scaled_dot_product_attention_backward, []

    def watched(*args, **options):
        asked.append(options["deterministic"])
        return backward(*args, **options)

    monkeypatch.setattr(ops, "scaled_dot_product_attention_backward", watched)
    x, attend = torch.randn(2, 2, 7, 16), compiled(lambda x: F.scaled_dot_product_attention(x, x, x))
    gradients(attend, x)
    torch.use_deterministic_algorithms(True)
    try:
        gradients(attend, x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert (asked[0], asked[-1]) == (False, True)


def test_outputs_that_are_views_show_the_right_elements(device):
    def views(x):
        y = x.t().exp()
        return x[len(x) - 2 :, 1:], y[1 : len(y) - 1], y, y[:, len(x) - 2 :].t()

    x, fast = torch.randn(4, 5, device=device.name), compiled(views, dynamic=True)
    assert_close(fast(x), views(x))
    assert_close(gradients(fast, x), gradients(views, x))


def test_a_saved_copy_outlives_a_write_and_gradients_share_no_memory(device):
    a, b = (torch.ones(3, device=device.name, requires_grad=True) for _ in range(2))

    def scaled(a, b, factor):
        result = (a + b) * factor.clone()
        factor.add_(1)
        return result

    compiled(scaled)(a, b, torch.full((3,), 2.0, device=device.name)).sum().backward()
    a.grad.zero_()
    assert b.grad.tolist() == [2.0] * 3


OPERATORS = {
    "rms_norm": (lambda x, w: F.rms_norm(x, (5,), w), (3, 5), (5,)),
    "group_norm": (lambda x, w: F.group_norm(x, 2, w, w * 2), (3, 4, 5), (4,)),
    "frozen batch_norm": (lambda x, w: F.batch_norm(x, w.detach(), w.detach().exp(), w), (3, 4, 5), (4,)),
    "softmaxes": (lambda x: x.softmax(0) + x.log_softmax(1), (3, 5)),
    "soft targets": (lambda x, y: F.cross_entropy(x, y.sigmoid(), label_smoothing=0.1), (3, 5), (3, 5)),
    "embedding": (lambda w, x: F.embedding((x * 2).long().abs() % 4, w, 1, scale_grad_by_freq=True), (4, 5), (9,)),
    "masked_scatter": (lambda x, y: x.masked_scatter(x[0] > 0, y), (3, 5), (4, 4)),
    "replication_pad": (lambda x: F.pad(x, (2, -1, 0, 3), "replicate"), (2, 3, 5)),
    "weight_norm": (torch._weight_norm, (3, 4, 2), (3, 1, 1)),
    "sgn": (lambda x: x.sgn() * x, (5,)),
    "a mask's gradient": (lambda x, m: F.scaled_dot_product_attention(x, x, x, m), (2, 2, 3, 16), (3, 3)),
    "broadcast queries": (lambda q, x: F.scaled_dot_product_attention(q, x, x), (1, 2, 3, 16), (2, 2, 3, 16)),
}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.sampled(1)
def test_an_operator_has_pytorchs_gradients(name, device):
    function, *shapes = OPERATORS[name]
    inputs = [torch.randn(shape, device=device.name) for shape in shapes]
    found = gradients(compiled(lambda *args: function(*args)), *inputs)
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(found, gradients(function, *inputs), rtol=1e-4, atol=1e-4)
