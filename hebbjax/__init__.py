"""Hebbian learning in JAX: write a rule for one sample, and get everything else."""

from hebbjax import (
    _migrations,
    connectivity,
    constraints,
    hopfield,
    metrics,
    spikes,
    stages,
    testing,
    theory,
)
from hebbjax._migrations import migrate_checkpoint
from hebbjax._serialization import restore_object
from hebbjax._sparse.rule import Sparse
from hebbjax.conv import Conv
from hebbjax.explanation import explain
from hebbjax.moments import correlation, covariance
from hebbjax.networks.attend import attend
from hebbjax.networks.layer import Layer
from hebbjax.networks.parameters import get_parameter_mask
from hebbjax.networks.simulate import Simulation, simulate
from hebbjax.networks.stack import Stack
from hebbjax.parameter_trees import gradients
from hebbjax.rule import DenseRule, Rule
from hebbjax.rules.bcm import BCM
from hebbjax.rules.competitive import Competitive, KMeans, Kohonen
from hebbjax.rules.deep import KrotovHopfield, SoftHebb
from hebbjax.rules.foldiak import Foldiak, Trace
from hebbjax.rules.gated import Instar, Outstar
from hebbjax.rules.homeostatic import Inhibitory, Scaling
from hebbjax.rules.ica import NonlinearHebb
from hebbjax.rules.linear import AntiHebb, Covariance, Hebb, hebb
from hebbjax.rules.momentum import Momentum
from hebbjax.rules.pca import Oja, Sanger, Subspace, oja, sanger, subspace
from hebbjax.rules.polynomial import ABCD, Polynomial, SecondOrder
from hebbjax.rules.similarity import SimilarityMatching
from hebbjax.rules.soft_bounds import SoftBounds
from hebbjax.rules.sparse import SparseCoding
from hebbjax.rules.supervised import RLS, Contrastive, Delta
from hebbjax.rules.three_factor import ThreeFactor
from hebbjax.rules.timing import STDP, TripletSTDP
from hebbjax.terms import Average, Batch, Lower, Moments, Outer, Sample, Terms
from hebbjax.training.initializers import initial_weights
from hebbjax.training.run import DivergenceError, Run
from hebbjax.training.safe_rate import suggest_lr
from hebbjax.training.stream import train_stream
from hebbjax.training.train import train
from hebbjax.updates import averaged, per_sample, respond, step
from hebbjax.whiten import whitening

__version__ = "0.3.0"

__all__ = [
    "ABCD",
    "BCM",
    "RLS",
    "STDP",
    "AntiHebb",
    "Average",
    "Batch",
    "Competitive",
    "Contrastive",
    "Conv",
    "Covariance",
    "Delta",
    "DenseRule",
    "DivergenceError",
    "Foldiak",
    "Hebb",
    "Inhibitory",
    "Instar",
    "KMeans",
    "Kohonen",
    "KrotovHopfield",
    "Layer",
    "Lower",
    "Moments",
    "Momentum",
    "NonlinearHebb",
    "Oja",
    "Outer",
    "Outstar",
    "Polynomial",
    "Rule",
    "Run",
    "Sample",
    "Sanger",
    "Scaling",
    "SecondOrder",
    "SimilarityMatching",
    "Simulation",
    "SoftBounds",
    "SoftHebb",
    "Sparse",
    "SparseCoding",
    "Stack",
    "Subspace",
    "Terms",
    "ThreeFactor",
    "Trace",
    "TripletSTDP",
    "attend",
    "averaged",
    "connectivity",
    "constraints",
    "correlation",
    "covariance",
    "explain",
    "get_parameter_mask",
    "gradients",
    "hebb",
    "hopfield",
    "initial_weights",
    "metrics",
    "migrate_checkpoint",
    "oja",
    "per_sample",
    "respond",
    "restore_object",
    "sanger",
    "simulate",
    "spikes",
    "stages",
    "step",
    "subspace",
    "suggest_lr",
    "testing",
    "theory",
    "train",
    "train_stream",
    "whitening",
]

_migrations.register_stored_names(__name__)
