"""The stored samples: how to create each one and how to resume from it, by the public API only.

`write.py` imports this module under old releases, so a name that a release lacks may be read only
inside a function. The pickles refer to `NoisyOja`, `SaturatingHebb`, `halve_weights` and
`decay_lr` by module and name. Do not rename those, and do not change a sample that is written.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import hebbjax as hj
import hebbjax.plot
import hebbjax.sklearn
from hebbjax import constraints
from hebbjax.sklearn import HebbianPCA, HebbianTransformer

DATA_DIRECTORY = Path(__file__).resolve().parent
RANDOM = np.random.default_rng(0)
W, X, Y = (RANDOM.random(shape, np.float32) / 2 for shape in ((3, 4), (12, 4), (12, 3)))
IMAGES = RANDOM.normal(size=(4, 5, 4, 2)).astype(np.float32)
SIGNED_W = 4 * W - 1
ADAM = optax.adam(0.01)
CONNECTIONS = np.array([[1, 0, 1, 1], [1, 1, 0, 1], [0, 1, 1, 1]], bool)


class Sample(NamedTuple):
    """A value that a user can store.

    Attributes:
        create: Returns the value.
        resume: Continues from the value, and returns the resulting arrays by name.
        has_checkpoint: Whether the value is stored by Orbax as well as by pickle.
    """

    create: Callable[[], Any]
    resume: Callable[[Any], dict[str, Any]]
    has_checkpoint: bool = True


class NoisyOja(hj.Rule):
    """A user's rule with a numeric field, a static field and random numbers."""

    sigma: float = 0.1
    power: int = 2

    def terms(self, s):
        noise = self.sigma * jax.random.normal(s.key, s.y.shape, s.y.dtype)
        return hj.Terms(post=s.y + noise, decay=s.y**self.power)


class SaturatingHebb(hj.DenseRule):
    """A user's dense rule."""

    limit: float = 1.0

    def delta(self, W, s):
        return (self.limit - W) * jnp.outer(s.y, s.x), None


def halve_weights(W):
    return W / 2


def decay_lr(initial_lr, step):
    return initial_lr / (1 + step)


def get_public_arrays(value, path="value"):
    """Return the arrays that documented attributes of `value` hold, by their path."""
    if isinstance(value, hj.Run):
        children = value._asdict() | {"columns": None}
    elif isinstance(value, hj.DivergenceError):
        children = {"message": str(value), "step": value.step, "run": value.run}
    elif isinstance(value, HebbianPCA | HebbianTransformer):
        names = [name for name in vars(value) if name.endswith("_") and name[0] != "_"]
        children = {name: getattr(value, name) for name in names}
    elif isinstance(value, getattr(hj, "Layer", ())):
        children = {"W": value.W, "state": value.state, "step": value.step}
    elif isinstance(value, getattr(hj, "Stack", ())):
        children = dict(enumerate(value))
    elif hasattr(value, "statistics"):
        children = {"statistics": value.statistics}
    elif isinstance(value, dict):
        children = value
    elif isinstance(value, tuple | list):
        children = value._asdict() if hasattr(value, "_asdict") else dict(enumerate(value))
    elif value is None or callable(value) or isinstance(value, Exception):
        return {}
    else:
        return {path: np.asarray(value)}
    arrays = {}
    for name, child in children.items():
        arrays |= get_public_arrays(child, f"{path}.{name}")
    return arrays


def train_rule(rule, start, inputs=X, **options):
    """Train on `inputs` in batches of 4, with the `Y` and `signal` that `rule` requires."""
    required = {"Y": Y, "signal": X[:, 0]}
    if type(rule).__name__ == "Contrastive":
        required["signal"] = X[::-1], Y
    if "optimizer" not in options:
        options["lr"] = 0.05
    options |= {name: required[name] for name in rule.needs if name in required}
    return hj.train(rule, start, inputs, batch_size=4, **options)


def make_rule_sample(rule, inputs=X, initial_W=W, **options):
    def create_run():
        return {"rule": rule, "run": train_rule(rule, initial_W, inputs, **options)}

    def resume_run(stored):
        assert stored["rule"] == rule
        run = train_rule(stored["rule"], stored["run"], inputs, **options)
        return get_public_arrays(run._replace(state=None, opt_state=None))

    return Sample(create_run, resume_run)


def make_constraint_sample(constraint, weights=SIGNED_W):
    return Sample(lambda: constraint, lambda stored: {"W": stored(weights)})


def make_training_constraint_sample(constraint, initial_W=SIGNED_W):
    def train_with_constraint(stored):
        return {"W": train_rule(hj.hebb, initial_W, constraint=stored).W}

    return Sample(lambda: constraint, train_with_constraint)


def make_layer_sample(rule, lr, constraint=None):
    def create_layer():
        return hj.Layer(rule, W, lr, constraint=constraint).learn(X[:6])

    def resume_layer(stored):
        layer = stored.learn(X[6:])
        return {"W": layer.W, "step": layer.step, "outputs": layer(X)}

    return Sample(create_layer, resume_layer)


def make_stack_sample(create_stages, inputs):
    def create_stack():
        return hj.Stack(create_stages()).fit(inputs, batch_size=4)

    def resume_stack(stored):
        stack = stored.fit(inputs[::-1], batch_size=4, together=True)
        return {"outputs": stored(inputs), "resumed_outputs": stack(inputs)}

    return Sample(create_stack, resume_stack)


def make_stage_sample(create_stage, has_checkpoint=False):
    return Sample(create_stage, lambda stored: {"outputs": stored(IMAGES)}, has_checkpoint)


def make_estimator_sample(create_estimator):
    def resume_estimator(stored):
        features = stored.transform(X)
        return {"features": features, "resumed_features": stored.partial_fit(X).transform(X)}

    return Sample(create_estimator, resume_estimator, has_checkpoint=False)


def catch_exception(function, *arguments):
    try:
        function(*arguments)
    except (ValueError, FloatingPointError) as error:
        return error
    raise AssertionError(f"{function.__name__} did not raise.")


def make_error_samples():
    """Exceptions are pickled when a worker process returns them."""

    def create_divergence_error():
        return catch_exception(train_rule, hj.hebb, 1e30 * W, 1e10 * X)

    def create_input_error():
        return catch_exception(train_rule, hj.hebb, W, np.where(X == X[7, 1], np.nan, X))

    def inspect_input_error(stored):
        assert isinstance(stored, ValueError)
        return {"names_row": "row 7" in str(stored)}

    return {
        "error-divergence": Sample(
            create_divergence_error, lambda stored: {"step": stored.run.step}, False
        ),
        "error-input": Sample(create_input_error, inspect_input_error, False),
    }


def get_exports():
    """Return every exported function and class, by its public name."""
    modules = [hj, hebbjax.plot, hebbjax.sklearn]
    modules += filter(inspect.ismodule, (getattr(hj, name) for name in hj.__all__))
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in module.__all__
        if callable(getattr(module, name))
    }


def compare_exports(stored):
    """A pickle refers to a function, such as `partial(hj.respond, rule, W)`, by its module."""
    exports = get_exports()
    return {name: export == exports.get(name) for name, export in stored.items()}


def make_constraint_samples():
    row_totals = np.array([[1.0], [0.5], [2.0]])
    return {
        "bounds": make_constraint_sample(constraints.bounds(-0.5, W)),
        "mask": make_constraint_sample(constraints.mask(CONNECTIONS)),
        "signs": make_constraint_sample(constraints.signs([1, -1, 0, 1])),
        "unit-norm": make_constraint_sample(constraints.unit_norm(row_totals)),
        "subtractive": make_constraint_sample(constraints.subtractive(2.0)),
        "subtractive-bounded": make_constraint_sample(constraints.subtractive(row_totals, 0, 0.6)),
        "multiplicative": make_constraint_sample(constraints.multiplicative(2.0), W),
        "multiplicative-bounded": make_constraint_sample(constraints.multiplicative(1.5, 0, 0.6)),
        "chain": make_training_constraint_sample(
            constraints.chain(
                halve_weights,
                constraints.chain(constraints.mask(CONNECTIONS), constraints.bounds(-0.2, 0.6)),
                constraints.subtractive(0.5),
            )
        ),
        "one-neuron": make_training_constraint_sample(constraints.unit_norm(2.0), W[0]),
    }


def add_prefix(prefix, samples):
    return {f"{prefix}-{name}": sample for name, sample in samples.items()}


def get_format1_run_rules():
    """Return the rules of `format1/runs.pickle`."""
    return {
        "hebb": hj.Hebb(0.25),
        "adam": hj.BCM(tau=5.0),
        "covariance": hj.Covariance(3.0),
        "abcd": hj.ABCD(W, 0.1, -0.2, 0.3),
        "second-order": hj.SecondOrder(post2=operator.neg),
        "outstar": hj.Outstar(),
        "k-means": hj.KMeans(),
        "kohonen": hj.Kohonen((3,), steps=10_000),
        "krotov-hopfield": hj.KrotovHopfield(3.0),
        "softhebb": hj.SoftHebb(bias_rate=0.01),
        "ica": hj.NonlinearHebb(),
        "foldiak": hj.Foldiak(warmup=1),
        "trace": hj.Trace(),
        "similarity": hj.SimilarityMatching(),
        "three-factor": hj.ThreeFactor(0.5, 4.0, centred=True),
        "stdp": hj.STDP(1.0, 0.5),
        "soft-bounds": hj.SoftBounds(hj.BCM(), -1.0, 2.0, 0.5),
        "conv": hj.Conv(hj.sanger, 4, padding="same"),
    }


def get_format1_samples():
    """Return the samples of `format1/samples.tar.xz`: what `format1/runs.pickle` lacks."""
    constraint_samples = make_constraint_samples() | {
        # Format 2 rejects both of these when they are constructed anew.
        "square-W": make_constraint_sample(constraints.bounds([0.0, 0.2, 0.4]), SIGNED_W[:, :3]),
        "conflicting-chain": make_constraint_sample(
            constraints.chain(constraints.unit_norm(2.0), constraints.bounds(-0.1, 0.1))
        ),
    }
    samples = add_prefix("constraint", constraint_samples) | make_error_samples()
    samples["exports"] = Sample(get_exports, compare_exports)
    samples["rule-user-dense"] = make_rule_sample(SaturatingHebb(0.8))
    samples["rule-competitive"] = make_rule_sample(hj.Competitive(nearest=False))
    return {name: sample._replace(has_checkpoint=False) for name, sample in samples.items()}


def get_format2_rules():
    stdp = hj.STDP(1.0, 0.5, 0.003, 0.005, 0.002)
    return {
        "hebb": hj.Hebb(0.25),
        "anti-hebb": hj.AntiHebb(),
        "covariance": hj.Covariance(3.0),
        "oja": hj.oja,
        "subspace": hj.subspace,
        "sanger": hj.sanger,
        "bcm": hj.BCM(5.0, 0.4, law_cooper=True),
        "abcd": hj.ABCD(W, 0.1, -0.2, 0.3, 0.5),
        "second-order": hj.SecondOrder(0.9, 0.2, -0.3, 0.1, 0.4, operator.neg),
        "polynomial": hj.Polynomial(np.linspace(-1, 1, 18).reshape(3, 3, 2)),
        "instar": hj.Instar(),
        "outstar": hj.Outstar(),
        "competitive": hj.Competitive(nearest=False),
        "k-means": hj.KMeans(),
        "kohonen": hj.Kohonen((3,), 1.5, 0.4),
        "krotov-hopfield": hj.KrotovHopfield(3.0, 3, 0.2),
        "softhebb": hj.SoftHebb(2.0, bias_rate=0.01),
        "ica": hj.NonlinearHebb(sign=-1.0),
        "foldiak": hj.Foldiak(0.25, warmup=4, settle_steps=5),
        "trace": hj.Trace(0.3),
        "similarity": hj.SimilarityMatching(0.4),
        "sparse-coding": hj.SparseCoding(0.02, 5),
        "delta": hj.Delta(),
        "contrastive": hj.Contrastive(),
        "inhibitory": hj.Inhibitory(0.6),
        "scaling": hj.Scaling(0.3, 4.0),
        "stdp": stdp,
        "triplet-stdp": hj.TripletSTDP(0.5, 0.2, 0.4, 0.1, 0.002, 0.005, 0.003, 0.004),
        "three-factor": hj.ThreeFactor(0.5, 4.0, 0.1, centred=True),
        "three-factor-stdp": hj.ThreeFactor(0.7, 5.0, rule=stdp),
        "soft-bounds": hj.SoftBounds(hj.BCM(5.0), -1.0, 2.0, 0.5),
        "sum": hj.oja + hj.Hebb(0.25),
        "sum-nested": stdp + hj.Scaling(0.3, 4.0) + hj.Covariance(3.0),
        "user-dense": SaturatingHebb(0.8),
    }


def record_norm_and_state(W, state):
    return {"norm": jnp.linalg.norm(W), "state": state}


def make_simulation_sample():
    def step_network(carry, x, key):
        y = carry["layer"](x)
        return {"layer": carry["layer"].learn(x), "total": carry["total"] + y}, y

    def create_simulation():
        carry = {"layer": hj.Layer(hj.BCM(5.0), W, 0.05), "total": jnp.zeros(3)}
        return hj.simulate(step_network, carry, X)

    def resume_simulation(stored):
        carry, outputs, _ = hj.simulate(step_network, stored.carry, X)
        return {"W": carry["layer"].W, "total": carry["total"], "outputs": outputs}

    return Sample(create_simulation, resume_simulation)


def make_optax_sample():
    def apply_update(weights, opt_state=None):
        # The stored state is that of `optax.chain(hj.as_optax(rule), optimizer)`.
        rule, optimizer = hj.BCM(5.0), optax.sgd(0.1, momentum=0.5)
        rule_state, sgd_state = opt_state or (None, optimizer.init(weights))
        gradients, rule_state = hj.gradients(rule, weights, X, state=rule_state)
        updates, sgd_state = optimizer.update(gradients, sgd_state, weights)
        return {"weights": weights + updates, "opt_state": (rule_state, sgd_state)}

    return Sample(
        lambda: apply_update(jnp.asarray(W)),
        lambda stored: {"W": apply_update(**stored)["weights"]},
    )


def create_image_stages():
    return [
        hj.stages.Standardise(1e-3, 6.0),
        hj.Layer(hj.Conv(hj.oja, (1, 2)), SIGNED_W, 0.05),
        hj.stages.Triangle(0.7),
        hj.stages.MaxPool(2, 1),
        hj.stages.MeanPool(2),
        hj.stages.flatten,
        halve_weights,
        hj.Layer(hj.BCM(5.0), X[:6, :2].T, 0.05, constraint=constraints.unit_norm()),
    ]


def get_format2_samples():
    """Return the samples of `format2/samples.tar.xz`."""
    stages = hj.stages
    rule_samples = {name: make_rule_sample(rule) for name, rule in get_format2_rules().items()}
    rule_samples["conv"] = make_rule_sample(
        hj.Conv(hj.BCM(5.0), (2, 1), (1, 2), "same", dilation=(2, 1)), IMAGES
    )
    rule_samples["user-noise"] = make_rule_sample(NoisyOja(0.2, 4), noise=jax.random.key(1))
    run_samples = {
        "history-outputs-optimizer": make_rule_sample(
            hj.BCM(5.0),
            optimizer=ADAM,
            key=jax.random.key(2),
            record=record_norm_and_state,
            keep_outputs=True,
        ),
        "one-neuron": make_rule_sample(hj.oja, initial_W=W[0], record_every=1),
    }
    layer_samples = {
        "constraint": make_layer_sample(
            hj.Covariance(3.0),
            0.05,
            constraints.chain(constraints.mask(CONNECTIONS), constraints.bounds(0.05, 0.4)),
        ),
        "function": make_layer_sample(hj.oja, 0.05, halve_weights),
        "schedule": make_layer_sample(hj.BCM(5.0), functools.partial(decay_lr, 0.2)),
        # Orbax cannot save a Partial that has no keyword arguments.
        "pytree-schedule": make_layer_sample(hj.oja, jax.tree_util.Partial(decay_lr, 0.2))._replace(
            has_checkpoint=False
        ),
    }
    stage_samples = {
        "max-pool": make_stage_sample(lambda: stages.MaxPool(3, 2, 1)),
        "mean-pool": make_stage_sample(lambda: stages.MeanPool(3, 2, 1)),
        "triangle": make_stage_sample(lambda: stages.Triangle(0.7), True),
        "standardise": make_stage_sample(lambda: stages.Standardise(0.1).learn(2 * IMAGES), True),
        "standardise-unfitted": Sample(
            lambda: stages.Standardise(0.1), lambda stored: {"outputs": stored.learn(X)(X)}
        ),
        "flatten": make_stage_sample(lambda: stages.flatten),
    }
    estimator_samples = {
        "pca": make_estimator_sample(lambda: HebbianPCA(2, whiten=True, batch_size=5).fit(X)),
        "transformer": make_estimator_sample(
            lambda: HebbianTransformer(hj.BCM(), epochs=2, random_state=3).fit(X)
        ),
        # One sample for three neurons leaves duplicate rows, which the next call reinitializes.
        "transformer-partial": make_estimator_sample(
            lambda: HebbianTransformer(hj.Kohonen(), 3, lr=0.1, random_state=3).partial_fit(X[:1])
        ),
    }
    return {
        **add_prefix("rule", rule_samples),
        **add_prefix("run", run_samples),
        **add_prefix("constraint", make_constraint_samples()),
        **add_prefix("layer", layer_samples),
        **add_prefix("stage", stage_samples),
        **add_prefix("estimator", estimator_samples),
        **make_error_samples(),
        "stack": make_stack_sample(create_image_stages, IMAGES),
        "simulation": make_simulation_sample(),
        "optax-state": make_optax_sample(),
        "exports": Sample(get_exports, compare_exports, has_checkpoint=False),
    }


def make_frame_run_sample():
    frame = pd.DataFrame(X, columns=list("abcd"))
    return Sample(
        lambda: train_rule(hj.oja, W, frame),
        lambda stored: {"W": train_rule(hj.oja, stored, frame[list("dcba")]).W},
    )


def make_frame_stack_sample():
    inputs, targets = pd.DataFrame(X, columns=list("abcd")), pd.DataFrame(Y, columns=list("efg"))
    return Sample(
        lambda: hj.Stack([hj.Layer(hj.Delta(), W, 0.05)]).fit(inputs, targets),
        lambda stored: {"W": stored.fit(inputs[list("dcba")], targets[list("gfe")])[0].W},
    )


def make_activated_layer_sample():
    def create_layer():
        return hj.Layer(hj.oja, W, 0.05, jnp.tanh, Y[0]).learn(X[:6])

    return make_layer_sample(hj.oja, 0.05)._replace(create=create_layer)


def get_format3_samples():
    """Return the samples of `format3/samples.tar.xz`: format 2's, and what 0.3.0 added."""
    indices = np.array([[0, 2], [1, -1], [2, 3]])
    return get_format2_samples() | {
        "rule-rls": make_rule_sample(hj.RLS()),
        "rule-momentum": make_rule_sample(hj.Momentum(hj.Delta(), beta=0.5)),
        "rule-scaled": make_rule_sample(hj.oja - 0.5 * hj.BCM(5.0)),
        "rule-sparse": make_rule_sample(
            hj.Sparse(hj.BCM(5.0), indices), initial_W=W[:, :2] * (indices >= 0)
        ),
        "run-frame": make_frame_run_sample(),
        "stack-frame": make_frame_stack_sample(),
        "layer-activated": make_activated_layer_sample(),
        "constraint-columns": make_constraint_sample(constraints.subtractive(1.0, axis=0)),
        "constraint-group": make_constraint_sample(
            constraints.multiplicative(1.0, where=CONNECTIONS), W
        ),
    }


SAMPLE_GETTERS = {
    "format1": get_format1_samples,
    "format2": get_format2_samples,
    "format3": get_format3_samples,
}
