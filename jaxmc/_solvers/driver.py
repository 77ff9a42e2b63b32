"""The one loop: run a solver in rounds, and stop on a certified gap or a reason."""

from typing import Any, NamedTuple

import jax
from jax import Array

from jaxmc._numerics.arrays import divide, first_that_holds, is_float, places, select
from jaxmc._numerics.backend import is_numpy, xp
from jaxmc._numerics.loops import any_member, cond, while_loop
from jaxmc._numerics.programs import program
from jaxmc._problems.objectives import Gap, PrimalSizes
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution, Status
from jaxmc._problems.units import (
    from_standard,
    standardise,
    to_standard,
    with_underflow,
)
from jaxmc._solvers import gains, gap
from jaxmc._solvers.algorithm import Algorithm, Pair, Progress
from jaxmc._solvers.choice import Chosen
from jaxmc._solvers.rounding import Precision
from jaxmc._solvers.start import zero_solution

# The fewest columns of the block beyond max_rank. More find the next singular values
# sooner and shorten the certificate, but every product pays for them.
_OVERSAMPLING = 4
# The gap is estimated once it is predicted to be within this factor of its target. A
# larger one wastes estimates, and a smaller one steps.
_PREDICTION_MARGIN = 2
# Rounds without a better gap after which a capped or rounded iteration is given up.
# Fewer stop sooner, but mistake more slow stretches for the end.
_PATIENCE = 20
# Where a solver that widens begins. More would find a high rank in fewer rounds.
_FIRST_NUMPY_RANK = 20
# Up to this many cells, compiling takes longer than a thousand solves.
_MAX_BRIEF_SIZE = 2**14
# From a cold start a concave penalty counts as the nuclear norm, until a round moves Y
# by less than this share or the steps are this many. Sooner, it would keep components
# that the first steps raise out of noise; later, it would only take longer.
_SETTLED_SHARE, _MAX_CONVEX_STEPS = 0.02, 200
_RUNNING = -1


class Limits(NamedTuple):
    tol: Array
    max_steps: Array
    # Whether a wider solve follows, so that a binding cap should end this one early.
    provisional: Array
    eps: Array  # of the dtype that the solution will be rounded to
    # Whether the gap may stay an estimate, which can be too low. None stands for no.
    is_rough: Array | None = None


class _Run(NamedTuple):
    """The iteration, as of its last round."""

    state: Any  # the solver's
    progress: Progress
    steps: Array
    unchecked: Array  # rounds since the last estimate of the gap
    bend: Array | None  # 1 once a concave penalty is in force, and 0 before


class _Monitor(NamedTuple):
    """The iteration, and what the last estimate of its gap found."""

    run: _Run
    checked: Progress  # of the round before that estimate
    assessment: gap.Assessment
    rank: Array  # −1 before the first estimate
    estimate: Array
    target: Array  # the estimate at which to try for a certificate
    best: Array  # the least estimate so far
    stalled_rounds: Array  # since then
    status: Array  # the reason to stop, should the certificate fail
    gain: gains.Gains = None  # of the features, in the run
    next_gain: gains.Gains = None


@program("max_rank")
def solve(
    problem: Problem,
    init: Solution | None,
    limits: Limits,
    max_rank: int,
    chosen: Chosen,
) -> Solution:
    obs = problem.obs
    if obs.shape[0] < obs.shape[1]:
        transposed = problem.transpose(), init and init._transpose()
        return solve(*transposed, limits, max_rank, chosen.transposed())._transpose()
    stated, problem = problem, problem.packed()
    valid = problem.is_valid() & (limits.tol >= 0)
    standard, units = standardise(problem)
    width, start = min(_block_width(max_rank), obs.shape[1]), None
    is_fitted = is_numpy() and chosen.widens_in_numpy
    if is_fitted:
        rank = 0 if init is None else int(init.rank)
        width = min(width, _block_width(max(rank + _OVERSAMPLING, _FIRST_NUMPY_RANK)))
    if init is not None:
        valid = valid & _is_finite(init)
        # A start of zeros has its mean at the centre of the data.
        is_cold = (init.mean == 0) & ~init.left.any() & problem.offsets.has_mean
        mean = xp.where(is_cold, problem.first_mean(), init.mean)
        init = init._replace(mean=mean)
        start = init._replace(dual=obs.pack(init.dual))._resized(width)
        start = to_standard(start, units)
    cold = (
        zero_solution(obs, 1)._replace(mean=problem.first_mean())
        if init is None
        else init
    )
    solver = chosen.bound(stated, cold, units, max_rank)
    is_endless = ~problem.has_minimum()
    limits = limits._replace(max_steps=xp.where(is_endless, 0, limits.max_steps))
    precision = Precision(limits.eps, units.centre / units.data)
    end = _iterate(standard, solver, start, limits, max_rank, width, valid, precision)
    end = end._replace(
        status=xp.where(valid & is_endless, Status.NO_MINIMUM.value, end.status)
    )
    pair = gains.undone(end.gain, solver.pair(standard, end.run.state))
    sol = _solution(standard, pair, end)
    kept = min(max_rank, sol.left.shape[1]) if is_fitted else max_rank
    sol = sol._with_cells(obs.unpack)._resized(kept)
    sol = with_underflow(
        from_standard(sol, problem.objective, units), units.data, limits.tol
    )
    return select(valid, sol, _invalid(sol))


def _block_width(max_rank: int) -> int:
    """Multiples of 8 fill the processor's vectors."""
    return -(-(max_rank + _OVERSAMPLING) // 8) * 8


def _iterate(
    problem: Problem,
    solver: Algorithm,
    start: Solution | None,
    limits: Limits,
    max_rank: int,
    width: int,
    valid: Array,
    precision: Precision,
) -> _Monitor:
    # To allow for rounding in every estimate makes the program shorter, and slower.
    is_brief = not is_numpy() and problem.obs.values.size <= _MAX_BRIEF_SIZE

    def advance(monitor: _Monitor) -> _Monitor:
        gain = monitor.next_gain
        seen = gains.applied(gain, problem)
        run, is_due = _run_to_target(seen, solver, monitor, limits, max_rank)
        pair = solver.pair(seen, run.state)
        # Under vmap, zeros spare the members that are not due a factorisation.
        pair = pair._replace(basis=pair.basis * is_due)
        known = gap.assess(problem, pair, gain, precision if is_brief else None)
        objective = problem.objective.value(known.primal)
        # Gains wait while the gap is wide, since the coefficients are not settled then.
        allowed = xp.maximum(limits.tol, known.gap.relative) / 3
        lower = gains.lowered(gain, seen, pair, objective, allowed)
        result = _updated(
            monitor, run, pair, known, objective, limits, solver.may_stall
        )
        result = result._replace(gain=gain, next_gain=lower)
        result = select(is_due, result, monitor._replace(run=run))
        if problem.is_plain:
            return result
        is_lost = (result.status == Status.OVERFLOW) & (monitor.rank >= 0)
        return select(is_lost, monitor._replace(status=result.status), result)

    def attempt(monitor: _Monitor) -> _Monitor:
        monitor = while_loop(_is_short, advance, monitor)
        pair, known = solver.pair(problem, monitor.run.state), monitor.assessment

        def prove() -> Gap:
            found = problem, pair, monitor.gain, known, None if is_brief else precision
            return gap.certify(*found, limits.tol, monitor.status != _RUNNING)

        if limits.is_rough is None:
            proved = prove()
        else:
            proved = cond(limits.is_rough, lambda: known.gap, prove)
        done = proved.relative <= limits.tol
        if not problem.penalty.is_linear:  # whose estimate also counts the movement
            done = done & (monitor.estimate <= limits.tol)
        return monitor._replace(
            assessment=known._replace(gap=proved),
            target=xp.minimum(monitor.target, monitor.estimate) / 2,
            status=xp.where(done, Status.CONVERGED, monitor.status),
        )

    zero, unknown = xp.zeros((), xp.int32), xp.full_like(limits.tol, xp.inf)
    gain = gains.first_gains(problem, limits.tol)
    start = start and gains.start_under(gain, start)
    state = solver.init(gains.applied(gain, problem), start, width)
    nothing, no_cells = xp.zeros_like(unknown), xp.zeros_like(problem.obs.values)
    unmoved = Progress(zero, unknown, unknown, nothing)
    sizes = PrimalSizes._make([nothing] * len(PrimalSizes._fields))
    bend = nothing if start is None else start.left.any().astype(nothing.dtype)
    first = _Monitor(
        run=_Run(
            state, unmoved, zero, zero, None if problem.penalty.is_linear else bend
        ),
        checked=unmoved,
        assessment=gap.Assessment(
            sizes, no_cells, nothing, nothing, Gap(nothing, nothing)
        ),
        rank=zero - 1,
        estimate=unknown,
        target=_first_target(limits),
        best=unknown,
        stalled_rounds=zero,
        status=xp.where(valid, zero + _RUNNING, Status.INVALID_INPUT),
        gain=gain,
        next_gain=gain,
    )
    return while_loop(lambda m: m.status == _RUNNING, attempt, first)


def _first_target(limits: Limits) -> Array:
    """The rest of tol is left for the bound on the dual norm."""
    return 0.9 * limits.tol


def _is_short(monitor: _Monitor) -> Array:
    return (monitor.status == _RUNNING) & ~(monitor.estimate < monitor.target)


def _run_to_target(
    problem: Problem,
    solver: Algorithm,
    monitor: _Monitor,
    limits: Limits,
    max_rank: int,
) -> tuple[_Run, Array]:
    """Take rounds until the gap may have reached its target, and say whether it may.

    The gap falls roughly as the movement does, which is cheap to follow. The first
    estimate comes before any step. Under vmap the rounds end as soon as one member is
    due, so that none waits for another.
    """
    goal = monitor.checked.movement * monitor.target / monitor.estimate
    goal = xp.where((monitor.checked.steps > 0) & (monitor.estimate > 0), goal, 0)

    def is_due(run: _Run) -> Array:
        _, movement, size, _ = run.progress
        is_far = movement > _PREDICTION_MARGIN * xp.maximum(goal, limits.tol * size / 8)
        is_early = is_far & (run.unchecked < solver.max_unchecked_rounds)
        is_early = (monitor.rank >= 0) & (is_early | (run.unchecked == 0))
        return _is_short(monitor) & ~(is_early & (run.steps < limits.max_steps))

    def goes_on(run: _Run) -> Array:
        return any_member(_is_short(monitor)) & ~any_member(is_due(run))

    def take_round(run: _Run) -> _Run:
        budget = limits.max_steps - run.steps
        seen = problem._replace(penalty=problem.penalty._bent_by(run.bend))
        state, progress = solver.step(seen, run.state, budget, max_rank)
        progress = progress._replace(steps=xp.asarray(progress.steps, xp.int32))
        steps, bend = run.steps + progress.steps, run.bend
        if run.bend is not None:
            is_settled = progress.movement <= _SETTLED_SHARE * progress.size
            bend = xp.where(is_settled | (steps >= _MAX_CONVEX_STEPS), 1, run.bend)
            # The convex steps' last movement says nothing of the way that is left.
            movement, size = (xp.where(bend > run.bend, 1, x) for x in progress[1:3])
            progress = progress._replace(movement=movement, size=size)
        return _Run(state, progress, steps, run.unchecked + 1, bend)

    run = while_loop(goes_on, take_round, monitor.run)
    return run, is_due(run)


def _updated(
    last: _Monitor,
    run: _Run,
    pair: Pair,
    assessment: gap.Assessment,
    objective: Array,
    limits: Limits,
    may_stall: bool,
) -> _Monitor:
    estimate = assessment.gap.relative
    if run.bend is not None:
        # Under a large λ, that gap is small while unpenalised values are still moving.
        moved = divide(run.progress.movement, run.progress.size)
        estimate = xp.maximum(estimate, xp.where(run.steps > 0, moved, 1))
    rank = xp.sum(pair.singular_values > 0, dtype=xp.int32)
    # A certificate that failed for want of a singular value says nothing of the next.
    has_grown = (rank > last.rank) & (estimate > limits.tol)
    target = xp.where(has_grown, _first_target(limits), last.target)
    improved = estimate < 0.99 * last.best
    best = xp.where(improved, estimate, last.best)
    stalled = xp.where(improved, 0, last.stalled_rounds + run.unchecked)
    is_lost = xp.isnan(assessment.guess) | ~xp.isfinite(objective)
    is_stalled = stalled >= _PATIENCE
    if limits.is_rough is not None:  # a search does not wait to be sure of a cap
        is_full = (last.checked.overflow > 0) & (run.progress.overflow > 0)
        is_stalled = is_stalled | (limits.is_rough & limits.provisional & is_full)
    status = _reason_to_stop(run, is_lost, is_stalled, limits)
    if may_stall:
        is_wide = estimate > xp.finfo(estimate.dtype).eps ** 0.4
        is_wrong = (status == Status.PRECISION_FLOOR) & is_wide
        status = xp.where(is_wrong, Status.STALLED.value, status)
    run = run._replace(unchecked=0 * run.unchecked)
    return _Monitor(
        run, run.progress, assessment, rank, estimate, target, best, stalled, status
    )


def _reason_to_stop(run: _Run, is_lost: Array, stalled: Array, limits: Limits) -> Array:
    _, movement, size, overflow = run.progress
    spent, rounded = run.steps >= limits.max_steps, run.progress.is_at_rounding_level
    # Early steps overshoot the rank, so a cap binds only once they have died down.
    binds = overflow > movement / 4
    settled = (movement <= limits.tol * size) | stalled
    stalled_by_cap = (overflow > 0) & stalled & (limits.provisional | ~rounded)
    is_capped = (binds & (settled | spent | limits.provisional)) | stalled_by_cap
    reasons = {
        Status.OVERFLOW: is_lost,
        Status.RANK_CAPPED: is_capped,
        Status.PRECISION_FLOOR: rounded & stalled,
        Status.MAX_STEPS: spent,
    }
    return first_that_holds(reasons, _RUNNING)


def _solution(problem: Problem, pair: Pair, end: _Monitor) -> Solution:
    proved, unsorted = end.assessment, pair.singular_values
    order = places(unsorted)[:, None] == xp.arange(len(unsorted))
    root, values = (
        xp.sqrt(unsorted)[:, None],
        xp.where(order, unsorted[:, None], 0).sum(0),
    )
    a, b = pair.left @ (order * divide(1, root)), pair.basis @ (order * root)
    primal, relative = proved.primal, proved.gap.relative
    if not problem.penalty.is_linear:
        primal = primal._replace(nuclear=problem.penalty.value(values).sum())
        relative = xp.full_like(relative, xp.nan)
    objective, outliers = problem.objective.value(primal), gap.outliers(problem, pair)
    if outliers is not None:
        objective = objective + problem.objective.cost(outliers)
    return Solution(
        **problem.fields(a, b, pair.offsets),
        singular_values=values,
        dual=proved.gap.dual_scale * proved.y,
        objective=objective,
        gap=relative,
        sigma=problem.objective.sigma(proved.primal, pair.plain_lam),
        steps=end.run.steps,
        status=end.status,
        outliers=outliers,
    )


def _is_finite(init: Solution) -> Array:
    used = [init.left, init.right, *init._offsets, init.dual]
    used = used + jax.tree.leaves(init.coefficients)
    return xp.all(xp.stack([xp.isfinite(x).all() for x in used]))


def _invalid(sol: Solution) -> Solution:
    return jax.tree.map(lambda x: xp.full_like(x, xp.nan) if is_float(x) else x, sol)
