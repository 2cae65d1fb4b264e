import math
import pickle

import pytest
import torch

from sparse_attn import LossConstraint, SparseTransformer, TransformerResult


def test_paths_are_the_product_of_the_layers_adjacencies(monkeypatch):
    stack, adjacencies = SparseTransformer(8, 2, 3), []
    for block in stack.blocks:

        def attend(*arguments, original=block.attention.attend, **options):
            result = original(*arguments, **options, return_edges=True)
            adjacencies.append(torch.nn.functional.pad(result.edges.sum(1), (0, 0, 0, 2)) + torch.eye(7))
            return result

        monkeypatch.setattr(block.attention, "attend", attend)
    tokens, context = torch.randn(4, 5, 8), torch.randn(4, 2, 8)
    for matrix in (False, True):
        result = stack(tokens, context, matrix=matrix)
        product = (adjacencies[-1] @ adjacencies[-2] @ adjacencies[-3])[:, :5]
        assert result.path_loss == product.sum() / 4
    assert torch.equal(result.path_matrix, product)


def test_without_a_path_there_is_no_dependence():
    stack, x = SparseTransformer(8, 1, 2, gate_bias=-1.5).eval(), torch.randn(1, 9, 8)
    paths = stack(x[:, :6], x[:, 6:], matrix=True).path_matrix[0]
    jacobian = torch.autograd.functional.jacobian(lambda x: stack(x[:, :6], x[:, 6:]).tokens, x)
    assert 0.2 < (paths > 0).float().mean() < 0.8
    assert torch.equal(jacobian[0, :, :, 0].abs().sum((1, 3)) > 0, paths > 0)


def test_padding_changes_nothing_whatever_it_holds():
    stack, tokens, context = SparseTransformer(8, 2, 2).eval(), torch.randn(1, 4, 8), torch.randn(1, 2, 8)
    padded = torch.cat([tokens, torch.full((1, 3, 8), torch.nan)], 1)
    found, expected = stack(padded, context, padding_mask=padded.isnan().any(-1)), stack(tokens, context)
    torch.testing.assert_close(found._replace(tokens=found.tokens[:, :4]), expected)
    assert not found.tokens[:, 4:].any()


def test_a_mask_over_the_tokens_leaves_the_context_open():
    stack = SparseTransformer(8, 1, 1, gates="open")
    result = stack(torch.randn(1, 2, 8), torch.randn(1, 1, 8), attn_mask=torch.ones(2, 2).bool(), matrix=True)
    assert result.path_matrix[0].tolist() == [[1, 0, 1], [0, 1, 1]]


def test_the_path_loss_closes_the_gates():
    stack, x = SparseTransformer(8, 1, 2), torch.randn(16, 5, 8)
    optimizer = torch.optim.Adam(stack.parameters(), 0.03)
    for _ in range(80):
        optimizer.zero_grad()
        stack(x).path_loss.backward()
        optimizer.step()
    assert stack.eval()(x).path_loss < 5.2


def test_kernel_and_reference_train_alike():
    runs = []
    for backend in ("cpu", "reference"):
        torch.manual_seed(0)
        stack = SparseTransformer(8, 2, 2, dropout=0.1, backend=backend, dtype=torch.float64)
        optimizer, x = torch.optim.SGD(stack.parameters(), 0.01), torch.randn(4, 5, 8).double()
        for _ in range(10):
            optimizer.zero_grad()
            result = stack(x[:, :3], x[:, 3:])
            (result.tokens.square().mean() + 0.1 * result.path_loss + result.logit_loss).backward()
            optimizer.step()
        runs.append(stack.state_dict())
    torch.testing.assert_close(*runs)


def test_annealing_does_not_recompile():
    torch.compiler.reset()
    stack, x = SparseTransformer(8, 1, 2), torch.randn(2, 5, 8)
    compiled = torch.compile(stack, backend="aot_eager", fullgraph=True)
    stack.gate_bias = 100
    assert compiled(x).path_loss == 5 * 6**2
    stack.gate_bias = -100
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(x).path_loss == 5


@pytest.mark.parametrize("layers", [2, 6, 40])
@pytest.mark.parametrize("matrix", [False, True])
def test_counts_at_any_depth(layers, matrix):
    """Token 0 reads only itself and the context, in one head. The other 15 read each other in all four."""
    forbidden = torch.ones(4, 16, 17, dtype=torch.bool)
    forbidden[:, 1:, 1:16] = forbidden[0, 0, 0] = forbidden[0, 0, 16] = False
    stack, x = SparseTransformer(8, 4, layers, gates="open"), torch.randn(1, 17, 8)
    result = stack(x[:, :16], x[:, 16:], attn_mask=forbidden, matrix=matrix)
    total = 15 * 61**layers + 2 ** (layers + 1) - 1
    assert result.log_path_loss.item() == pytest.approx(math.log(total))
    assert result.path_loss.item() == pytest.approx(total if layers < 40 else math.inf, rel=1e-5)
    if matrix:
        assert result.path_matrix[0, 0].tolist() == pytest.approx([2**layers] + [0] * 15 + [2**layers - 1])
        assert torch.equal(result.path_matrix[0] > 0, ~forbidden[0])


@pytest.mark.parametrize("layers", [8, 24])
def test_a_deep_path_loss_has_a_gradient_that_adam_can_square(layers):
    stack = SparseTransformer(8, 8, layers, 8)
    result, weights = stack(torch.randn(1, 64, 8)), stack.blocks[0].attention.in_proj_weight
    (logarithmic,) = torch.autograd.grad(result.log_path_loss, weights, retain_graph=True)
    LossConstraint(0.1)(result.path_loss, 0 * result.tokens.sum()).backward()
    assert logarithmic.any()
    torch.testing.assert_close(weights.grad / 2**30, logarithmic)
    assert all(weight.grad.square().isfinite().all() for weight in stack.parameters())


def test_the_result_is_a_tuple_of_four_with_the_logarithm_beside_it():
    stack, x = SparseTransformer(8, 1, 2), torch.randn(3, 5, 8)
    with torch.no_grad():
        result = stack(x, matrix=True)
    _, path_loss, _, matrix = result
    torch.testing.assert_close(result.log_path_loss, matrix.sum((1, 2)).log().mean())
    assert pickle.loads(pickle.dumps(result)).log_path_loss == result.log_path_loss
    assert TransformerResult(*result).log_path_loss == path_loss.log()


def test_the_logarithm_leaves_compiled_code():
    stack, x = SparseTransformer(8, 1, 1).eval(), torch.randn(3, 5, 8)
    assert torch.compile(stack, backend="eager", fullgraph=True)(x).log_path_loss == stack(x).log_path_loss


def test_training_on_the_paths_in_eval_warns():
    with pytest.warns(RuntimeWarning, match="no gradient"):
        SparseTransformer(8, 1, 1).eval()(torch.randn(3, 5, 8)).log_path_loss.backward()


def test_an_empty_batch_has_zero_losses():
    result = SparseTransformer(8, 1, 2)(torch.zeros(0, 5, 8))
    assert (result.tokens.shape, result.path_loss, result.logit_loss) == ((0, 5, 8), 0, 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tokens", torch.zeros(5, 8)),
        ("context", torch.zeros(1, 2, 8)),
        ("padding_mask", torch.zeros(2, 4).bool()),
    ],
)
def test_bad_calls(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        SparseTransformer(8, 1, 1)(**{"tokens": torch.zeros(2, 5, 8), name: value})
