"""Problems, proofs, solvers of one's own, and the parts to make them of."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import TALL, WIDE, assert_gradient, case, parameter_for, relative_error, slow

import jaxmc
from jaxmc import problems
from jaxmc.solvers import Pair, Solver

C = case(noise=0.3, skew=2)


def problem_of(kind, c=C, layout="dense", **parts):
    arguments = [] if kind == "exact" else [parameter_for(kind, c)]
    return getattr(problems, kind)(
        c.obs(layout), *arguments, weights=c.weights, **parts
    )


@dataclasses.dataclass
class Proximal(Solver):
    """It has a traced attribute and a static one."""

    share: float = 1.0
    repeats: int = 1

    def init(self, problem, start):
        return start.to_dense()

    def step(self, problem, x):
        for _ in range(self.repeats):
            new = jaxmc.proximal_step(x, problem.obs, problem.lam, problem.weights)
            x = x + self.share * (new - x)
        return x


class Splitting(Solver):
    """Douglas and Rachford's, for the exact problem without weights."""

    def init(self, problem, start):
        return start.to_dense(), jnp.zeros_like(problem.obs.values)

    def step(self, problem, state):
        (x, y), obs = state, problem.obs
        new = y + obs.values - obs.gather(x)
        return jaxmc.svt(x + obs.scatter(2 * new - y), 1.0), new

    def pair(self, problem, state):
        return Pair(*state)


class Alternating(Solver):
    """Gradient steps on thin factors and offsets, for a ridge of 2."""

    def init(self, problem, start):
        (n1, n2), key = problem.obs.shape, jax.random.key(0)
        left, right = (jax.random.normal(key, (n, 2)) for n in (n1, n2))
        return left, right, start.mean, start.row_offsets, start.col_offsets

    def step(self, problem, state):
        a, b, mean, row, col = state
        g = problem.gradient(a @ b.T + mean + row[:, None] + col[None])
        slopes = g @ b + problem.lam * a, g.T @ a + problem.lam * b, g.sum() / 20
        slopes += (g.sum(1) + 2 * row, g.sum(0) + 2 * col)
        return tuple(x - 0.02 * slope for x, slope in zip(state, slopes, strict=True))

    def pair(self, problem, state):
        return Pair(state[:2], offsets=state[2:])


@pytest.mark.parametrize("layout, shape", [("dense", TALL), slow("sparse", WIDE)])
def test_a_solver_of_ones_own_gets_the_gap_and_the_statuses(layout, shape):
    c = case(shape, noise=0.3, skew=2)
    c = c._replace(data=1000 * c.data)
    problem = problem_of("penalized", c, layout)
    best, x = oracle.optimum("penalized", c, float(problem.lam))
    sol = jaxmc.solve(problem, Proximal(1.0, 2))
    assert sol.converged and relative_error(sol.to_dense(), x) < 1e-4
    early = jaxmc.solve(problem, Proximal(1.0, 2), max_steps=3)
    assert early.status == jaxmc.Status.MAX_STEPS and early.steps == 3
    assert 1e-3 < 1 - best / early.objective <= early.gap
    assert jaxmc.solve(problem, Proximal(0.0, 2)).status == jaxmc.Status.STALLED
    assert jaxmc.solve(problem, Proximal(np.nan, 2)).status == jaxmc.Status.OVERFLOW


@pytest.mark.slow
def test_a_solver_of_ones_own_meets_the_rank_cap_and_a_warm_start():
    problem, solver = problem_of("penalized"), Proximal()
    assert jaxmc.solve(problem, solver, max_rank=1).status == jaxmc.Status.RANK_CAPPED
    best = jaxmc.solve(problem, tol=1e-10)
    assert jaxmc.solve(problem, solver, init=best).steps == 0


@pytest.mark.slow
def test_a_solver_of_ones_own_may_give_a_dual_point_or_factors_and_offsets():
    c = case(WIDE, noise=0, share=0.8)
    sol = jaxmc.solve_exact(c.obs("sparse"), solver=Splitting())
    assert sol.converged and relative_error(sol.to_dense(), c.truth) < 1e-6
    problem = problems.penalized(jaxmc.observe(c.data + 5, c.mask), 4.0, offsets=2.0)
    sol, expected = jaxmc.solve(problem, Alternating()), jaxmc.solve(problem)
    assert sol.converged and sol.objective == pytest.approx(
        float(expected.objective), 2e-7
    )
    with pytest.raises(ValueError, match="must give offsets"):
        jaxmc.solve(problem, Proximal())


@pytest.mark.slow
def test_a_solver_of_ones_own_gets_the_derivative_and_the_tuner():
    def error(lam, values):
        obs, options = C.obs().with_values(values), {"weights": C.weights, "tol": 1e-12}
        sol = jaxmc.solve_penalized(
            obs, lam, solver=Proximal(lam / (1 + lam)), **options
        )
        return jnp.mean((sol.to_dense() - C.truth) ** 2)

    assert_gradient(error, 2.0, C.data)
    own, default = (
        jaxmc.tune(jax.random.key(0), C.obs(), mix=0.0, solver=x)
        for x in (Proximal(), None)
    )
    assert own.solution.converged and own.loss == pytest.approx(default.loss, 2e-3)


@pytest.mark.slow
def test_a_stack_of_problems_and_of_solvers_is_vmapped():
    lams, obs = jnp.array([1.0, 3.0]), C.obs()
    stack = jax.vmap(lambda lam: problems.penalized(obs, lam))(lams)
    solvers = jax.vmap(Proximal)(jnp.array([1.0, 0.5]))
    sol = jax.jit(jax.vmap(jaxmc.solve))(stack, solvers)
    proofs = jax.jit(jax.vmap(jaxmc.certify))(stack, sol.to_dense())
    assert sol.converged.all() and (proofs.gap < 3e-7).all()
    with pytest.raises(ValueError, match="Use jax.vmap"):
        jaxmc.solve(stack)


@pytest.mark.parametrize("kind", ["penalized", "scaled", "bounded", "exact"])
def test_a_proof_is_true_and_tight_for_any_matrix(kind):
    problem, w = problem_of(kind), np.outer(*C.weights)
    best, x = oracle.optimum(kind, C, parameter_for(kind, C))
    assert jaxmc.certify(problem, x).gap < 1e-6
    # At holes, so that it stays feasible.
    other = x + 0.1 * np.cos(C.data) * ~C.mask
    proof, misfit = jaxmc.certify(problem, other), np.linalg.norm(C.mask * (C.data - x))
    objective = np.linalg.norm(w * other, "nuc") * float(problem.lam or 1)
    objective += {
        "penalized": misfit**2 / 2,
        "scaled": 2 * misfit / C.mask.sum() ** 0.5,
    }.get(kind, 0)
    assert proof.objective == pytest.approx(objective, rel=1e-10)
    assert -1e-8 < proof.gap - (1 - best / objective) < 1e-6
    assert np.linalg.norm(np.asarray(proof.dual) / w, 2) <= float(problem.lam or 1)
    assert jaxmc.certify(problem, np.zeros(TALL)).gap > 0.01


@pytest.mark.parametrize("shape", [TALL, slow(WIDE)])
def test_a_proof_allows_for_offsets_and_features(shape):
    c = case(shape, noise=0.3, skew=2)
    features = jaxmc.Features(row=np.cos(c.data[:, :2]))
    problem = problem_of("penalized", c, "sparse", offsets=2.0, features=features)
    sol = jaxmc.solve(problem)
    for x in (sol, sol.to_dense()):
        proof = jaxmc.certify(problem, x)
        assert proof.gap < 2e-7 and proof.objective == pytest.approx(
            float(sol.objective)
        )
    # To a problem without offsets, they are a part of X.
    plain = problem_of("penalized", c, "sparse")
    ways = [jaxmc.certify(plain, x).objective for x in (sol, sol.to_dense())]
    assert ways[0] == pytest.approx(float(ways[1]), rel=1e-10)


def test_a_proof_refuses_a_matrix_outside_the_cone_and_claims_nothing_if_concave():
    obs, x = jaxmc.observe(np.diag([3.0, -3.0])), np.diag([2.0, -2.0])
    psd = problems.penalized(obs, 1.0, penalty=jaxmc.penalties.PSD())
    assert jaxmc.certify(psd, x).gap >= 1 and jaxmc.certify(psd, x.clip(0)).gap < 1e-6
    proof = jaxmc.certify(
        problems.penalized(obs, 1.0, penalty=jaxmc.penalties.Log(1.0)), x
    )
    assert np.isnan(proof.gap) and proof.objective == pytest.approx(1 + 2 * np.log(3))


@pytest.mark.parametrize("offsets", [None, 2.0])
def test_a_matrix_is_a_warm_start(offsets):
    problem = problem_of("penalized", offsets=offsets)
    cold = jaxmc.solve(problem, "factored")
    warm = jaxmc.solve(problem, "factored", init=np.asarray(cold.to_dense()), tol=1e-6)
    assert warm.converged and warm.objective == pytest.approx(
        float(cold.objective), 1e-6
    )
    assert warm.steps < cold.steps + 10 if offsets else warm.steps == 0
    clean = case(noise=0)
    assert jaxmc.solve_rank(clean.obs(), 2, init=clean.truth).steps <= 3


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda p: jaxmc.solve(p.obs), "Expected a problem"),
        (lambda p: jaxmc.solve(p, Proximal), "instance of your own"),
        (lambda p: jaxmc.solve(p, init=np.zeros(WIDE)), r"matrix of shape \(24, 16\)"),
        (lambda p: jaxmc.certify(p, np.full(TALL, np.nan)), "x must be finite"),
        (lambda p: problems.penalized(p.obs, 1.0, tol=0.1), "go to jaxmc.solve"),
        (lambda p: jaxmc.solve_exact(p.obs, solver="factored"), "only the penalized"),
        (
            lambda p: jaxmc.tune(jax.random.key(0), p.obs, penalty="scad"),
            "'log', 'mcp'",
        ),
        (lambda p: jaxmc.svt(np.eye(3), np.ones(2)), "one for each singular value"),
        (lambda p: jaxmc.spectral_map(jnp.sum, np.eye(3)), "for each of the 3"),
    ],
)
def test_a_bad_call_is_named(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call(problem_of("penalized"))


def test_proximal_steps_descend_to_the_optimum():
    problem, x = problem_of("penalized", layout="sparse"), np.ones(TALL)
    w, lam, objectives = np.outer(*C.weights), float(problem.lam), []
    for _ in range(1500):
        x = np.asarray(jaxmc.proximal_step(x, problem.obs, lam, C.weights))
        loss = np.sum(C.mask * (x - C.data) ** 2) / 2
        objectives.append(loss + lam * np.linalg.norm(w * x, "nuc"))
    assert np.diff(objectives).max() < 1e-10
    assert objectives[-1] == pytest.approx(oracle.optimum("penalized", C, lam)[0], 1e-7)


def random_matrix(shape, is_complex, values=None):
    rng = np.random.default_rng(0)
    z = rng.normal(size=shape) + (1j * rng.normal(size=shape) if is_complex else 0)
    u, s, vh = np.linalg.svd(z, full_matrices=False)
    return u, (s := s if values is None else np.array(values)), vh, u * s @ vh


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("tau", [1.5, np.array([0, 0.5, 1, 3])])
def test_svt_takes_complex_matrices_and_a_threshold_for_each_value(tau, is_complex):
    u, s, vh, z = random_matrix((4, 6), is_complex)
    np.testing.assert_allclose(
        jaxmc.svt(z, tau), u * np.maximum(s - tau, 0) @ vh, atol=1e-12
    )
    single = z.astype(np.complex64 if is_complex else np.float32)
    assert jaxmc.svt(single, tau).dtype == single.dtype


@pytest.mark.parametrize("values", [None, [2.0, 2.0, 0, 0]])
@pytest.mark.parametrize("shape, is_complex", [((6, 4), False), ((4, 6), True)])
def test_a_spectral_map_has_the_derivative_of_its_polynomial(shape, is_complex, values):
    z = random_matrix(shape, is_complex, values)[3]

    def mapped(c, z):
        return jaxmc.spectral_map(lambda s: s + c * s**3 + s * (s @ s), z)

    def polynomial(c, z):
        return z + c.astype(z.dtype) * z @ z.conj().T @ z + z * jnp.vdot(z, z)

    def derivatives(function):
        def loss(c, z):
            return jnp.sin(function(c, z).real).sum() + function(c, z).imag.sum()

        at, along = (jnp.float64(0.3), z), (jnp.float64(1), np.cos(z))
        first = jax.jvp(function, at, along), jax.grad(loss, (0, 1))(*at)
        return first, None if values else jax.jvp(jax.grad(loss, 1), at, along)[1]

    found, expected = (
        jax.jit(lambda f=f: derivatives(f))() for f in (mapped, polynomial)
    )
    for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-8, atol=1e-8)


def test_the_thresholds_have_a_gradient_and_a_jump_has_none():
    z = random_matrix((6, 4), False)[3]
    assert_gradient(
        lambda z, tau: jnp.sin(jaxmc.svt(z, tau)).sum(), z, [0.1, 0.3, 0.5, 3]
    )
    split = jax.grad(lambda z: jaxmc.svt(z, jnp.array([0.0, 0.5])).sum())(jnp.eye(2))
    assert np.isnan(split).any()
