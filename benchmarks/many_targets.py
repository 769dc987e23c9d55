"""One sweep over the 64 squares of a board, against a sweep for each square.

python benchmarks/many_targets.py [narrow] [wide]
"""

import sys

import numpy as np
import pandas as pd
import torch
from timing import measure_time, print_comparison

import tl_probing as tlp

SQUARES = [f"{column}{row}" for column in "abcdefgh" for row in range(1, 9)]
MOVE_COUNT = 60
# The width and the number of games. Othello-GPT has width 512.
CASES = {"narrow": (128, 100), "wide": (512, 100)}


def simulate_games(game_count, rng):
    """Return each move and the board after it. A move fills a square and flips the stones next to it in its row."""
    moves = rng.random((game_count, len(SQUARES))).argsort(axis=1)[:, :MOVE_COUNT]
    board = np.zeros((game_count, len(SQUARES)), dtype=int)
    boards = []
    for index, move in enumerate(moves.T[:, :, None]):
        squares = np.arange(len(SQUARES))
        is_adjacent = (abs(squares - move) == 1) & (squares // 8 == move // 8)
        board = np.where(squares == move, (-1) ** index, np.where(is_adjacent, -board, board))
        boards.append(board)
    return moves, np.stack(boards, axis=1)


def make_activations(width, game_count):
    """Return rows that superpose a direction for each state of each square, and noise."""
    rng = np.random.default_rng(0)
    moves, boards = simulate_games(game_count, rng)
    states = boards.reshape(-1, len(SQUARES)) + 1
    x = np.eye(3)[states].reshape(len(states), -1) @ rng.normal(size=(3 * len(SQUARES), width))
    x += rng.normal(size=x.shape) * width**0.5 / 4
    games, positions = np.divmod(np.arange(len(x)), MOVE_COUNT)
    columns = {"example": games, "position": positions, "text": moves.ravel().astype(str), "label": None}
    rows = pd.DataFrame(columns | {"group": games} | dict(zip(SQUARES, states.T, strict=True)))
    provenance = {"model": {}, "data": {"token_labels": True}, "extraction": {"unit": "token"}}
    tensors = {"blocks.0.hook_resid_post": torch.tensor(x, dtype=torch.float32)}
    return tlp.Activations(tensors, rows, list(map(str, moves.tolist())), {}, provenance)


def benchmark_sweep(width, game_count):
    acts = make_activations(width, game_count)
    tlp.probe_sweep(acts, label=SQUARES[:2])
    peer_seconds, sweeps = measure_time(lambda: [tlp.probe_sweep(acts, label=square) for square in SQUARES], 3)
    seconds, joint = measure_time(lambda: tlp.probe_sweep(acts, label=SQUARES), 3)
    expected = pd.concat([sweep.table for sweep in sweeps], ignore_index=True)
    predicted = np.concatenate([sweep.examples["predicted"] for sweep in sweeps])
    agreement = (
        f"{(joint.examples['predicted'] == predicted).mean():.3%} of predictions and "
        f"{(joint.table['C'] == expected['C']).sum()} penalties equal, "
        f"accuracy within {(joint.table['accuracy'] - expected['accuracy']).abs().max():.1e}"
    )
    print_comparison(f"64 labels, {len(acts):,} rows x {width}", peer_seconds, seconds, None, agreement)


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        benchmark_sweep(*CASES[name])
