"""Expressions that must give the same values on the null driver as on the CPU."""

import torch
import torch.nn.functional as F

EXPRESSIONS = """
a + b; a + 3; torch.add(a, b, alpha=2); a - row; 5 - a; a * b; a * 2; -a; a.abs(); a.sign(); a / b; a / 4
a // b; a // 3; a % 4; a % b; a.fmod(4); torch.div(a, b, rounding_mode="trunc"); b ** 2; 2 ** b
torch.maximum(a, b); torch.minimum(a, row); a.clamp(-2, 3); a.clamp(min=0); a.clamp(max=1); a.clamp(-b, b)
a == b; a != 2; a < b; a <= 0; a > row; a >= 1; m & (a > 0); m | (a > 0); m ^ (a > 0); ~m; ~a; a & 6
m.logical_not(); m.logical_and(a); m.logical_or(a); torch.where(m, a, row); a.masked_fill(m, 9)
x.floor(); x.ceil(); x.round(); x.trunc(); x.abs().sqrt(); x.exp(); b.float().log(); b.float().reciprocal()
x.isfinite(); x.isnan(); x.isinf(); x.int(); x.half(); x.bfloat16(); a.bool(); a.to(torch.uint8); m.float()
a.clone().add_(b); a.clone().mul_(3); x.clone().div_(2); a.clone().fill_(4); a.clone().zero_()
a.sum(); a.sum(0); a.sum(-1, keepdim=True); cube.sum((0, 2)); m.sum(0); x.mean(); x.mean(1); b.prod(1)
a.max(); a.min(); a.amax(0); a.amin(1); distinct.max(1); distinct.min(0); distinct.argmax()
distinct.argmin(1)
a.aminmax(); m.any(); m.all(); m.any(0); m.all(1); a.cumsum(0); m.cumsum(1); torch.tensor(a.equal(a))
torch.histc(b.float(), 6, 0, 6); torch.histc(x, 4); b.flatten().bincount(minlength=9)
torch.arange(2, 20, 3, device=a.device); torch.ones_like(a); torch.eye(3, device=a.device); F.one_hot(b, 7)
a.tril(); cube.triu(1); torch.cat([a, b]); torch.cat([a, b[:, :2]], -1); torch.stack([a, b], 1)
a.T.contiguous()
big.cumsum(0); big.cumsum(0); big.cumsum(1); big.flip(0).cumsum(0); big.T.cumsum(0); big * 0; big * 0; big * 2
big.clone().add_(1).add_(1); big.clone().add_(1).add_(1); big[big > 0]; big[big > 0]; big[big > 1]
F.pad(a, (1, 2)); F.pad(a, (-1, 1, 2, 0), value=7); a.flip(1); a.roll(-1, 1); a.roll(3); a.repeat(2, 1, 3)
a[::2, 1:].contiguous(); row.expand(3, 5).contiguous(); row.repeat_interleave(2); a.repeat_interleave(2, 0)
a.repeat_interleave(b[0], 1); row.repeat_interleave(b[0]); torch.repeat_interleave(b[0])
a.gather(1, places); a.scatter(1, places, b); a.scatter(1, places, 8); a.scatter_add(1, places, b)
a.clone().scatter_(1, places, 1); a.index_select(1, picks); F.embedding(picks, x)
a.index_add(0, picks, b[:3]); a.index_copy(0, picks, b[:3]); a.index_fill(1, picks, 7)
a[m]; a[picks]; a[:, picks]; a[picks, picks]; a[-picks]; a[m[:, 0]]; a[places[:3, :1], picks]; a[a > 99]
cube[:, picks % 2]; cube[picks % 2, :, picks]; cube[:, picks % 2, picks]
a.index_put((m,), row[0]); a.index_put((picks,), row); a.index_put((picks % 2, picks % 2), picks, True)
assigned(a, (slice(None), picks), 6); assigned(a, (slice(1, 3), slice(None, None, 2)), 6)
assigned(a, a > 99, 1)
a.masked_select(m); a.masked_select(m[0]); row.masked_select(m); a.masked_scatter(m, b); m.nonzero()
torch.where(m)
distinct.sort(1); distinct.sort(0, descending=True); a.argsort(stable=True); distinct.topk(2)
distinct.float().topk(2, 0)
a.unique(return_inverse=True, return_counts=True); b.flatten().unique_consecutive(return_counts=True)
torch.searchsorted(row.sort()[0], a); torch.searchsorted(row.sort()[0], a, right=True)
"""


def assigned(tensor, index, value):
    result = tensor.clone()
    result[index] = value
    return result


def operands():
    torch.manual_seed(0)
    return {
        "a": torch.randint(-6, 7, (4, 5)),
        "b": torch.randint(1, 6, (4, 5)),
        "x": torch.randn(4, 5) * 3,
        "m": torch.rand(4, 5) < 0.5,
        "row": torch.randint(-6, 7, (5,)),
        "cube": torch.randint(-6, 7, (2, 3, 4)),
        "distinct": torch.randperm(20).view(4, 5),
        "places": torch.rand(4, 5).argsort(1)[:, :2].contiguous(),
        # The driver keeps the results for a tensor of this size, and must tell the calls apart.
        "big": torch.randint(-6, 7, (64, 64)),
        "picks": torch.tensor([3, 0, 1]),
    }


def differences():
    """Each expression that differs, with how. It also gives how many were tried."""
    on_host = operands()
    on_device = {name: tensor.npu() for name, tensor in on_host.items()}
    expressions = [part.strip() for line in EXPRESSIONS.strip().splitlines() for part in line.split(";")]
    found = {}
    for expression in expressions:
        expected = eval(expression, {"torch": torch, "F": F, "assigned": assigned}, on_host)
        try:
            actual = eval(expression, {"torch": torch, "F": F, "assigned": assigned}, on_device)
            torch.testing.assert_close(actual, expected, check_device=False, check_dtype=False)
        except (AssertionError, RuntimeError) as error:
            found[expression] = str(error)[:200]
    return found, len(expressions)
