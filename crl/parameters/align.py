"""The remix of the parameters under which each acts on the fewest tokens, in the fewest states."""

import torch
from torch import Tensor

_STARTS, _STEPS, _MOST_ROWS = 4, 300, 4096


@torch.enable_grad()
def sparsest_remix(slopes: Tensor) -> Tensor:
    """Takes slopes J [state, parameter, token, feature], and returns the matrix G that makes G @ J sparse.

    It minimises Σ_p log Σ_state,token ‖(G J)_p‖ - log |det G|. That is the identifiability theorem's
    assumption of a sparsest graph as an objective, and does not depend on the scale of any row of G.
    """
    n_params = slopes.shape[1]
    if n_params < 2:
        return torch.eye(n_params)
    rows = slopes.transpose(1, 2).flatten(0, 1)  # [state and token, parameter, feature]
    values, vectors = torch.linalg.eigh(torch.einsum("rpf,rqf->pq", rows, rows).double() / len(rows))
    whiten = (vectors / values.clamp(min=1e-12).sqrt()).T.float()
    rows = whiten @ rows

    # Drawing rows in proportion to their size, and then normalising them, keeps the sum's expectation.
    size = rows.flatten(1).norm(dim=1) + 1e-12
    drawn = torch.multinomial(size, _MOST_ROWS, replacement=True)
    columns = (rows[drawn] / size[drawn, None, None]).permute(1, 2, 0).flatten(1)

    def cost(remixes: Tensor) -> Tensor:
        squares = (remixes @ columns).unflatten(-1, (-1, _MOST_ROWS)).square().sum(-2)
        return (squares + 1e-8).sqrt().mean(-1).log().sum(-1) - remixes.slogdet().logabsdet

    remixes = torch.linalg.qr(torch.randn(_STARTS, n_params, n_params)).Q.contiguous().requires_grad_()
    optimizer = torch.optim.Adam([remixes])
    for step in range(_STEPS):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / _STEPS) ** 2
        optimizer.zero_grad()
        cost(remixes).sum().backward()
        optimizer.step()
    return remixes.detach()[cost(remixes).argmin()] @ whiten
