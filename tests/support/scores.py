"""Metrics as a user would write them."""

import torch


def margin(outputs, targets):
    return (outputs.amax(1) - outputs.mean(1)).mean()


def iou(outputs, targets, classes):
    guesses = outputs.argmax(1)
    both = [((guesses == c) & (targets == c)).sum() for c in range(classes)]
    either = [((guesses == c) | (targets == c)).sum() for c in range(classes)]
    return torch.stack(both), torch.stack(either)


class F1:
    """Of operations that have no rule for tiles. The fifth class never occurs."""

    def __call__(self, outputs, targets):
        table = torch.bincount((targets * 5 + outputs.argmax(1))[targets >= 0], minlength=25).view(5, 5)
        return 2 * table.diag(), table.sum(0) + table.sum(1)


def hits():
    return lambda outputs, targets: (int((outputs.argmax(1) == targets).sum()), targets.numel())


def for_each_sample(outputs, targets):
    return outputs.sum(1)


def pair_for_each_sample(outputs, targets):
    return outputs.sum(1), outputs.abs().sum(1)


def nothing(outputs, targets):
    pass


class Stateful:
    def __call__(self, outputs, targets):
        return 0

    update = compute = __call__
