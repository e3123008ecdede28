"""Marks the cases of a test that `make test` leaves to `make test-further`. Every test keeps a case in `make test`."""

import pytest


def further(*values):
    return pytest.param(*values, marks=pytest.mark.further)


def all_of(values, usual):
    """Cases of one argument each, of which those not in `usual` are further ones."""
    assert all(each in values for each in usual)
    return [each if each in usual else further(each) for each in values]
