"""Replay `Auto` and patience over the validation losses of public fine-tuning runs.

Cost is the fraction of a curve's steps that were used. Regret is the relative gap between the best loss up to
the stop and that of the full curve. The curves are of raw weights, so `auto`'s averaging has no effect.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from timing import print_header, print_row

from ignite_es.rules import Auto, Patience, StoppingPolicy


def replay_curve(rule, curve):
    policy, steps, losses = (
        StoppingPolicy(rule, "loss", on_nonfinite="miss"),
        curve["steps"],
        curve["val_loss"],
    )
    for index, (step, epoch, loss) in enumerate(zip(steps, curve["epoch"], losses, strict=True)):
        policy.set_max_checks(round((index + 1) * (curve.get("max_steps") or steps[-1]) / step))
        lr = curve["lr"][index] if curve.get("lr") else None
        policy.update({"loss": loss} | ({} if lr is None else {"lr": lr}), 0.0, step, epoch)
        if policy.get_stop_reason():
            break
    return step / steps[-1], 1 - min(losses) / policy.best_score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="a JSON Lines file with val_loss, steps, epoch and lr")
    curves = [json.loads(line) for line in parser.parse_args().path.read_text().splitlines()]
    print(f"{len(curves)} curves\n")
    print_header("Rule", "Cost", "Regret")
    for rule in (Patience(1), Patience(2), Patience(3), Auto()):
        cost, regret = np.mean([replay_curve(rule, curve) for curve in curves], axis=0)
        print_row(f"`{rule}`", f"{cost:.2f}", f"{regret:.2%}")
