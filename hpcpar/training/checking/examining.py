"""The check before submission. It builds all that the ranks would, without weights, and runs it on the meta device."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import torch

from hpcpar.config import imports
from hpcpar.config.errors import InputError, Problem
from hpcpar.config.experiment import Experiment
from hpcpar.config.findings import Findings, Question
from hpcpar.config.layout import Layout
from hpcpar.config.memory import ERROR, Estimate, in_units
from hpcpar.config.site import Site
from hpcpar.config.values import crossed
from hpcpar.parallel.pipeline.allocations import tensors_in
from hpcpar.parallel.regions import fits
from hpcpar.runtime.meta import meta_batch
from hpcpar.training import components, traits
from hpcpar.training.checking import fitting
from hpcpar.training.checking.excuses import blamed, in_words, lacks_a_gpu, require_excusable, try_for_real
from hpcpar.training.checking.footprint import Estimator
from hpcpar.training.checking.hollow import META, example_of, hollow_model
from hpcpar.training.checking.labels import require_known_labels
from hpcpar.training.checking.rehearsing import Rehearser, Subject
from hpcpar.training.metrics import Metrics, build_metrics
from hpcpar.training.precision import Precision
from hpcpar.training.rates import Rates

_ODD_SAMPLES = 7  # a number that no other dimension is likely to have
_SMALL_SIDES = {2: (128, 256, 512), 3: (32, 64, 128)}  # tried in turn, for images and for volumes


def examine(question: Question) -> Findings:
    """Every problem that the others do not hide."""
    examination = _Examination(question.experiment)
    if subject := examination.build():
        with examination.noting("model"):
            examination.rehearse(subject)
            if question.site:
                examination.weigh(subject, question.site)
        if question.shrink and not examination.findings.problems:
            examination.findings.size = _small_size(question.experiment, subject)
    return examination.findings


class _Examination:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.findings = experiment, Findings()
        self._dtype = Precision(experiment.train.precision, META).dtype
        self._process = 0
        self._runs = True  # without values
        self._metrics: Metrics | None = None

    @contextmanager
    def noting(self, key: str) -> Iterator[None]:
        """What is raised becomes a problem; at `key`, if it comes from the user's own code."""
        try:
            yield
        except InputError as error:
            self.findings.problems += [each for each in error.problems if each not in self.findings.problems]
        except (Exception, SystemExit) as error:
            if lacks_a_gpu(error) and self.experiment.train.device != "cpu":
                message = f"This needs a GPU to be built, so little could be checked. It raised {in_words(error)}"
                self.findings.warnings.append(Problem(message, key))
            else:
                self.findings.problems.append(blamed(error, key))

    def build(self) -> Subject | None:
        experiment, examples, model, scores = self.experiment, None, None, False
        imports.enter(experiment.workdir)
        with self.noting("data"):
            splits = components.open_data(experiment)
            examples = {name: example_of(split) for name, split in splits.items()}
            for split in splits.values():
                split.inspect()
        with self.noting("model"):
            if examples:
                model = hollow_model(experiment, splits["train"], examples["train"][0], self._dtype)
            elif imports.is_import_path(experiment.model.name):
                imports.resolve(experiment.model.name, "model")
        self._process = psutil.Process().memory_info().rss
        with self.noting("loss"):
            components.build_criterion(experiment.loss)
            scores = True
        with self.noting("metrics"):
            self._metrics = build_metrics(experiment)
        with self.noting("optimizer"):
            # Real, since an optimiser may look at its weights, or at their device.
            weights: list[torch.Tensor] = [
                torch.nn.Parameter(torch.zeros([min(n, 2) for n in each.shape], dtype=each.dtype), each.requires_grad)
                for each in (model.parameters() if model is not None else ())
            ]
            optimizer = components.build_optimizer(experiment.optimizer, weights, fusable=False)
            if examples:
                steps = -(-len(splits["train"]) // experiment.train.batch_size)
                Rates(experiment.optimizer.lr_schedule, optimizer, experiment.train.epochs, steps)
        if model is None or not examples or not scores:
            return None
        self.findings.warnings += [Problem(text, "parallel.dbs") for text in traits.warnings(experiment, model)]
        return Subject(model, splits, examples)

    def rehearse(self, subject: Subject) -> None:
        experiment, findings = self.experiment, self.findings
        with self.noting("model"):
            traits.require_splittable_batch(experiment, subject.model)
        rehearser = Rehearser(experiment, subject)
        samples = rehearser.samples(experiment.microbatches)
        try:
            _run_layout(rehearser)
        except InputError:
            raise
        except Exception as error:
            require_excusable(error, rehearser, samples)
            self._runs = False
            findings.notes.append(
                f"The {rehearser.running} cannot run without values or a GPU, so the layout's shapes, tiles and "
                f"activations are not checked. It raised {in_words(error)}"
            )
        else:
            if not all(map(torch.is_floating_point, tensors_in(subject.examples["train"][0]))):
                try_for_real(rehearser, samples)  # the meta device minds neither types nor indices
        if rehearser.objective.by_labels and len(rehearser.output_shape) > 1:
            with self.noting("data"):
                ignored = getattr(components.build_criterion(experiment.loss), "ignore_index", -100)
                require_known_labels(subject.splits, rehearser.output_shape[1], ignored)
        if self._runs and self._metrics and self._metrics.functions:
            try:
                Rehearser(experiment, subject, self._metrics).run(_workable_cuts(rehearser), samples)
            except InputError as error:
                findings.problems += error.problems
            except Exception as error:  # many look at values
                findings.notes.append(f"The metrics were not tried, since without values one raised {in_words(error)}")

    def weigh(self, subject: Subject, site: Site) -> None:
        experiment, findings = self.experiment, self.findings
        estimator = Estimator(experiment, subject, site, self._process, self._runs)
        try:
            estimate = estimator.estimate(experiment)
        except Exception as error:  # the forward pass has run, so this is more likely the mimicry's fault
            findings.notes.append(f"Activations are not estimated: the attempt raised {in_words(error)}")
            estimator.runs = False
            estimate = estimator.estimate(experiment)
        findings.estimate = estimate
        if estimate.device.kind == "GPU" and math.prod(estimator.largest) >= 2**31:
            message = (
                f"A rank makes a tensor of {crossed(estimator.largest)}, which has 2^31 elements or more. Some GPU "
                "kernels fail there, such as grouped convolutions and upsampling. Use more tiles or micro-batches."
            )
            findings.warnings.append(Problem(message, "parallel"))
        if not estimate.worst.fits:
            # Compiling fuses operations, and so keeps less than is estimated.
            certain = estimate.worst.overflows and not (experiment.train.compile and estimate.worst is estimate.device)
            if estimate.worst.fraction > 1 and estimator.runs:
                findings.suggestion = fitting.suggest(estimator, estimate, _run_layout)
            (findings.problems if certain else findings.warnings).append(self._shortage(estimate, certain))

    def _shortage(self, estimate: Estimate, certain: bool) -> Problem:
        fill, found = estimate.worst, self.findings.suggestion
        who = "A rank needs" if fill.ranks == 1 else f"The {fill.ranks} ranks of a {fill.kind} need"
        why = ", since each builds the whole model there" * (fill is estimate.host)
        text = (
            f"{who} {'about' if estimate.complete else 'at least'} {in_units(fill.bytes)}{why}, "
            f"and a {fill.kind} has {in_units(fill.capacity or 0)}. "
        )
        text += "" if certain else f"The estimate may be off by {ERROR:.0%}, so this may not fit. "
        if found:
            size = f"{found.ranks} rank{'s' * (found.ranks > 1)} on {found.nodes} node{'s' * (found.nodes > 1)}"
            text += f"This fits, with {in_units(found.bytes)} and {size}: {' '.join(found.options)} {found.caveat}"
        elif certain:
            text += "No layout that fits was found. Use a smaller model, batch or image, or a larger device."
        return Problem(text.strip(), "parallel")


def _workable_cuts(rehearser: Rehearser) -> list[str]:
    if rehearser.layout.local_replicas > 1:  # not every cut can lead into them; the planner finds those that can
        with suppress(Exception):
            return rehearser.plan(_ODD_SAMPLES, math.inf)
    return rehearser.division.unmeasured_cuts()


def _run_layout(rehearser: Rehearser) -> None:
    """Training and evaluation, at each size of micro-batch that may fail in a way of its own."""
    experiment, subject, layout = rehearser.experiment, rehearser.subject, rehearser.layout
    cuts, samples = _workable_cuts(rehearser), rehearser.samples(experiment.microbatches)
    traits.runs_in_torch(experiment, subject.model, rehearser.precision.place(subject.examples["train"][0]))
    rehearser.division.owners(cuts)
    rehearser.run(cuts, samples)
    for split in subject.splits.keys() - {"train"}:
        rehearser.run(cuts, samples, split)
    if layout.local_replicas > 1:
        rehearser.run(cuts, _ODD_SAMPLES)
    left = len(subject.splits["train"]) % experiment.train.batch_size
    if left and layout.replicas == 1 and samples > 1 and left % samples == 1 and traits.batch_norms(subject.model):
        try:
            rehearser.run(cuts, 1)
        except ValueError as error:
            message = f"An epoch ends in a micro-batch of one sample. {error}. Change this, or data.limit."
            raise InputError(message, "train.batch_size") from None


def _small_size(experiment: Experiment, subject: Subject) -> tuple[int, ...] | None:
    inputs, precision = subject.examples["train"][0], Precision(experiment.train.precision, META)
    if not (isinstance(inputs, torch.Tensor) and inputs.is_floating_point()):
        return None
    for side in _SMALL_SIDES.get(inputs.ndim - 2, ()):
        size = tuple(min(side, length) for length in inputs.shape[2:])
        if size == inputs.shape[2:]:
            break
        smaller = inputs.new_zeros((*inputs.shape[:2], *size))
        with suppress(Exception):  # a model with a classifier for one size, or with too many halvings, refuses it
            model = hollow_model(experiment, subject.splits["train"], smaller, precision.dtype)
            with META:
                model.train()(meta_batch(precision.place(smaller)))
            if not (grid := Layout.of(experiment.parallel).grids[0]) or fits(size, grid):
                return size
    return None
