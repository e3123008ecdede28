"""Imported by the process that test ranks are forked from. It does once what each would spend half a second on."""

# ruff: noqa: F401
import gc

import numpy.ma
import pytest
import torch.distributed.pipelining
import torchvision

import hpcpar.training.running
from hpcpar.runtime.meta import meta_module

from support import lab, oracle, tiled
from support.experiments import experiment

experiment().changed({"seed": 1})
meta_module(lab.small())(torch.empty(2, 3, 8, 8, device="meta"))
torch.fx.symbolic_trace(lab.small())
gc.freeze()  # or a collection would copy every page of the parent
