"""A small GPT that learns to continue number sequences. It knows nothing of profile-agent."""

from __future__ import annotations

import argparse

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Layer(nn.Module):
    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(hidden)
        self.qkv = nn.Linear(hidden, 3 * hidden)
        self.projection = nn.Linear(hidden, hidden)
        self.mlp_norm = nn.LayerNorm(hidden)
        self.mlp = nn.Sequential(nn.Linear(hidden, 4 * hidden), nn.GELU(), nn.Linear(4 * hidden, hidden))

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        q, k, v = (
            self.qkv(self.attention_norm(x)).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        )
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).reshape(x.shape))
        result: Tensor = x + self.mlp(self.mlp_norm(x))
        return result


class Embedding(nn.Module):
    def __init__(self, vocabulary: int, length: int, hidden: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, hidden)
        self.positions = nn.Parameter(0.02 * torch.randn(length, hidden))

    def forward(self, tokens: Tensor) -> Tensor:
        result: Tensor = self.tokens(tokens) + self.positions
        return result


class GPT(nn.Module):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        self.recompute = options.recompute
        self.embedding = Embedding(options.vocab_size, options.seq_length, options.hidden_size)
        self.layers = nn.ModuleList(Layer(options.hidden_size, options.heads) for _ in range(options.layers))
        self.final_norm = nn.LayerNorm(options.hidden_size)
        self.output_layer = nn.Linear(options.hidden_size, options.vocab_size, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.recompute else layer(x)
        logits: Tensor = self.output_layer(self.final_norm(x))
        return logits


def sequences(options: argparse.Namespace) -> Tensor:
    """Each counts up from a random start, in a random stride of 1 to 3."""
    starts = torch.randint(options.vocab_size, (options.micro_batch_size, 1))
    strides = torch.randint(1, 4, (options.micro_batch_size, 1))
    tokens: Tensor = (starts + strides * torch.arange(options.seq_length + 1)) % options.vocab_size
    return tokens.to(options.device)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--micro-batch-size", "--mbs", type=int, default=2)
    parser.add_argument("--micro-batches", type=int, default=1, help="gradient accumulation")
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--hidden-size", type=int, default=128)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--seq-length", type=int, default=128)
    parser.add_argument("--vocab-size", type=int, default=512)
    parser.add_argument("--device", default="cpu")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    torch.manual_seed(0)
    model = GPT(options).to(options.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(options.steps):
        total = 0.0
        for _ in range(options.micro_batches):
            tokens = sequences(options)
            loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            torch.autograd.backward(loss / options.micro_batches)
            total += loss.item() / options.micro_batches
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} loss {total}", flush=True)


if __name__ == "__main__":
    main()
