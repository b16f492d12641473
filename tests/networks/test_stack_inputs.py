"""A stack's inputs: targets, signals, loaders, data frames and large offsets."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import hebbjax as hj
from hebbjax.stages import MaxPool, MeanPool, Standardise
from tests.catalogue import M, P, assert_allclose, make_inputs

pytestmark = pytest.mark.usefixtures("quick_compiler")
W, X = make_inputs()
RANDOM = np.random.default_rng(1)
Y, REWARD, READOUT = RANDOM.random((P, 3)), RANDOM.normal(size=P), RANDOM.normal(size=(3, M))


def make_supervised_stack():
    return hj.Stack(
        [Standardise(), hj.Layer(hj.ThreeFactor(), W, 0.01), hj.Layer(hj.Delta(), READOUT, 0.01)]
    )


@pytest.mark.parametrize("is_loader", [False, True])
def test_fit_passes_targets_and_the_signal_to_the_layers_that_use_them(is_loader):
    loader = list(zip(*(np.split(array, [3, 20]) for array in (X, Y, REWARD)), strict=True))
    stack = make_supervised_stack().fit(*([loader] if is_loader else [X, Y, REWARD]), batch_size=4)
    inputs = (X - X.mean(axis=0)) / X.std(axis=0)
    hidden_W = hj.train(hj.ThreeFactor(), W, inputs, 0.01, signal=REWARD, batch_size=4).W
    expected = hj.train(hj.Delta(), READOUT, inputs @ hidden_W.T, 0.01, Y=Y, batch_size=4).W
    assert_allclose(stack[1].W, hidden_W)
    assert_allclose(stack[2].W, expected)


def test_simultaneous_fit_passes_a_supervised_layers_own_outputs_up():
    lower, upper = hj.Layer(hj.Delta(), W[:3], 0.1), hj.Layer(hj.oja, READOUT.T, 0.01)
    stack = hj.Stack([lower, upper]).fit(iter([(X[:9], Y[:9]), (X[9:], Y[9:])]), together=True)
    for x, y in zip(X, Y, strict=True):
        lower, upper = lower.learn(x, Y=y), upper.learn(lower(x))
    assert_allclose(stack[0].W, lower.W)
    assert_allclose(stack[1].W, upper.W)


@pytest.mark.parametrize("together", [False, True])
def test_standardise_leaves_out_masked_rows(together):
    mask = np.arange(P) % 3 > 0
    stack = hj.Stack([Standardise()]).fit(
        np.where(mask, X.T, np.nan).T, mask=mask, together=together
    )
    assert_allclose(stack[0].statistics.mean, X[mask].mean(axis=0))
    assert_allclose(stack[0].statistics.variance, X[mask].var(axis=0))


@pytest.mark.parametrize("together", [False, True])
def test_standardise_keeps_the_signal_under_a_large_float64_offset(together):
    shifted = X.astype(float) + 1.7e9 * (np.arange(X.shape[1]) % 2)
    expected = (X - X.mean(axis=0)) / X.std(axis=0)
    for source in (shifted, [(shifted[:20],), (shifted[20:],)]):
        stack = hj.Stack([Standardise()]).fit(source, together=together)
        assert_allclose(stack(shifted), expected)
    assert_allclose(Standardise().learn(shifted[:20]).learn(shifted[20:])(shifted), expected)


def test_stack_matches_the_columns_of_a_data_frame_by_name():
    frame = pd.DataFrame({"a": [0.0, 2.0], "b": [100.0, 300.0]})
    stack = hj.Stack([Standardise(), jnp.positive]).fit(frame)
    assert stack[:1](frame[["b", "a"]]).tolist() == [[-1, -1], [1, 1]]
    assert stack(frame[["b", "a"]].iloc[0] * [1, 0] + [200, 0]).tolist() == [-1, 1]
    with pytest.raises(ValueError, match="learning began with"):
        stack(frame.rename(columns={"a": "c"}))


class SignalDelta(hj.Rule):
    def terms(self, s):
        return hj.Terms(post=s.signal["target"] - s.y)


def fit_arguments(stack, **fields):
    return stack.fit(np.ones((1, 1)), **fields)


def fit_chunks(stack, **fields):
    return stack.fit([{"X": np.ones((1, 1)), **fields}])


@pytest.mark.parametrize("fit", [fit_arguments, fit_chunks])
@pytest.mark.parametrize(
    "rebuild",
    [lambda stack: stack, lambda stack: stack[1:], lambda stack: hj.Stack([jnp.abs, stack[:2]])],
    ids=["same", "sliced", "nested"],
)
@pytest.mark.parametrize(
    ("rule", "to_fields"),
    [(hj.Delta(), lambda Y: {"Y": Y}), (SignalDelta(), lambda Y: {"signal": {"target": Y}})],
    ids=["Y", "signal"],
)
def test_resumed_stack_matches_the_columns_of_every_field_by_name(fit, rebuild, rule, to_fields):
    targets = pd.DataFrame({"left": [1.0], "right": [2.0]})
    stack = hj.Stack([jnp.positive, hj.Layer(rule, np.zeros((2, 1)), 0.5)])
    stack = rebuild(fit(stack, **to_fields(targets)))
    assert fit(stack, **to_fields(targets[["right", "left"]]))[-1].W.tolist() == [[0.75], [1.5]]


def test_new_readout_on_fitted_layers_takes_targets_with_other_names():
    first, readout = hj.Layer(hj.oja, W, 0.01), hj.Layer(hj.Delta(), READOUT, 0.01)
    features = hj.Stack([first, readout]).fit(X, pd.DataFrame(Y, columns=list("abc")))[:1]
    stack = hj.Stack([features, readout])
    assert_allclose(stack.fit(X, pd.DataFrame(Y, columns=list("def")))[1].W, stack.fit(X, Y)[1].W)


@pytest.mark.parametrize(
    "train",
    [
        lambda W, rows: hj.Stack([hj.Layer(hj.Delta(), W, 0.5)]).fit(rows)[0].W,
        lambda W, rows: hj.train_stream(hj.Delta(), W, rows, 0.5).W,
    ],
    ids=["stack", "stream"],
)
def test_targets_of_single_row_chunks_are_matched_by_name(train):
    x, y = pd.Series({"a": 1.0}), pd.Series({"left": 1.0, "right": 2.0})
    assert train(np.zeros((2, 1)), [(x, y), (x, y.iloc[::-1])]).tolist() == [[0.75], [1.5]]


def test_stack_fills_out_for_one_sample():
    out = np.zeros(2)
    assert hj.Stack([jnp.abs])([1.0, -2.0], out=out) is out and out.tolist() == [1, 2]


@pytest.mark.parametrize(("pool", "reduce"), [(MaxPool, np.max), (MeanPool, np.mean)])
def test_pooling_with_a_large_window_matches_numpy(pool, reduce):
    assert_allclose(pool(18)(X[None]), reduce(X[:36].reshape(1, 2, 18, -1), axis=2))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("other rows", lambda: hj.Stack([lambda X: X - X.mean(axis=0, keepdims=True)])(X)),
        ("other rows", lambda: hj.Stack([lambda X: jnp.cumsum(X, axis=0)])(X)),
        ("out has dtype float16", lambda: hj.Stack([jnp.exp])(20 * X, out=np.empty(X.shape, "f2"))),
        ("needs Y", lambda: hj.Stack([hj.Layer(hj.oja, W, 0.1)]).fit(X, Y)),
        ("reads signal", lambda: hj.Stack([hj.Layer(hj.oja, W, 0.1)]).fit(X, signal=REWARD)),
        ("Y and X have different", lambda: make_supervised_stack().fit(X, Y[1:], REWARD)),
        ("takes 3 passes", lambda: make_supervised_stack().fit(iter([(X, Y, REWARD)]))),
    ],
)
def test_stack_rejects_what_it_would_misread(message, call):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("offset", [0, 1e6])
def test_loader_of_frames_and_nested_stack_match_columns_by_name(offset):
    frame = pd.DataFrame(X[:, :3].astype(float) * [1, 2, 4] + offset, columns=list("abc"))
    reordered = frame[list("cba")]
    stack = hj.Stack([hj.Stack([Standardise()]).fit([frame[:20], reordered[20:]]), jnp.positive])
    assert_allclose(stack(reordered), (frame - frame.mean()) / frame.std(ddof=0))


def test_fit_reads_every_chunk_of_a_queue_or_a_ragged_list():
    class Queue(list):
        def __iter__(self):
            while self:
                yield self.pop()

    stack = hj.Stack([hj.Layer(hj.oja, W, 0.01)])
    assert stack.fit([X[:9], X[9:]])[0].step == P
    assert stack.fit(Queue([(X[:9],), (X[9:],)]))[0].step == P


def test_layers_read_their_own_keys_of_a_shared_signal_and_a_sum_gets_targets():
    class ErrorDriven(hj.Rule):
        def terms(self, s):
            return hj.Terms(post=s.signal["error"])

    rules = ErrorDriven(), hj.ThreeFactor(), hj.Hebb(0.1) + hj.Delta()
    stack = hj.Stack([hj.Layer(rule, 0.5 * np.eye(3), 0.01) for rule in rules])
    fitted = stack.fit(X[:, :3], Y, {"error": Y, "reward": REWARD})
    hidden = X[:, :3] @ np.asarray(fitted[0].W).T
    assert_allclose(fitted[1].W, hj.train(rules[1], stack[1].W, hidden, 0.01, signal=REWARD).W)
    assert_allclose(fitted[2].W, hj.train(rules[2], stack[2].W, fitted[1](hidden), 0.01, Y=Y).W)


def test_single_samples_together_match_a_loop_over_supervised_and_unsupervised_layers():
    rules = hj.oja, hj.Delta(), hj.BCM()
    layers = [hj.Layer(rule, 0.5 * np.eye(3), 0.01) for rule in rules]
    fitted = hj.Stack([layers[0], jnp.tanh, *layers[1:]]).fit(X[:, :3], Y, together=True)
    for x, y in zip(X[:, :3], Y, strict=True):
        hidden = jnp.tanh(layers[0](x))
        top = layers[2].learn(layers[1](hidden))
        layers = [layers[0].learn(x), layers[1].learn(hidden, Y=y), top]
    for actual, expected in zip((fitted[0], *fitted[2:]), layers, strict=True):
        assert_allclose(actual.W, expected.W)
        assert actual.step == P


class UndeclaredDelta(hj.Rule):
    def terms(self, s):
        return hj.Terms(post=s.y - s.u)


class DeclaredDelta(UndeclaredDelta):
    needs = ("Y",)


class UnsupervisedDelta(UndeclaredDelta):
    needs = ()


class UndeclaredHebb(hj.Rule):
    def terms(self, s):
        return hj.Terms(post=s.y)


def fit_below_delta(rule, W):
    top = hj.Layer(hj.Delta(), np.zeros((1, len(W))), 0.5)
    return hj.Stack([hj.Layer(rule, W, 0.5), top]).fit([[1.0]], [[3.0]])[0].W.tolist()


@pytest.mark.parametrize("rule", [UndeclaredDelta(), hj.Momentum(UndeclaredDelta())])
def test_stack_rejects_a_rule_that_may_expect_targets(rule):
    with pytest.raises(ValueError, match=r"stack\[0\], UndeclaredDelta.*needs = "):
        fit_below_delta(rule, [[1.0]])


def test_stack_routes_targets_where_they_are_unambiguous():
    assert fit_below_delta(DeclaredDelta(), [[1.0]]) == [[2.0]]
    assert fit_below_delta(UnsupervisedDelta(), [[1.0]]) == [[1.0]]
    assert fit_below_delta(UndeclaredHebb(), [[1.0]]) == [[1.5]]
    assert fit_below_delta(UndeclaredDelta(), [[1.0], [1.0]]) == [[1.0], [1.0]]  # Y cannot fit
    assert fit_below_delta(hj.SoftHebb(rescale=False), [[2.0]]) == [[0.5]]
