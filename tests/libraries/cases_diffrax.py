"""diffrax's solvers and options, as a table. Each case maps (y0, p) of one lane to some arrays."""

import diffrax as dx
import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx

from libraries.checks import key_of

PID = dx.PIDController(rtol=1e-4, atol=1e-6)
TIMES = jnp.linspace(0, 2, 21)


def lotka(t, y, p):
    return jnp.array([p[0] * y[0] - p[1] * y[0] * y[1], p[3] * y[0] * y[1] - p[2] * y[1]])


def in_time(t, y, p):
    return eqx.error_if(lotka(t, y, p), t > 5, "too late")


def solve(y0, p, solver=None, terms=None, t1=2.0, dt0=0.05, adaptive=True, **options):
    if adaptive:
        options.setdefault("stepsize_controller", PID)
    terms, solver = terms or dx.ODETerm(lotka), solver or dx.Tsit5()
    return dx.diffeqsolve(terms, solver, 0.0, t1, dt0, y0, p, **options)


def ode(**options):
    return lambda y0, p: solve(y0, p, **options).ys


def saving(**what):
    """Where a step ends hangs on the last bit of an error estimate, so these steps are fixed."""

    def case(y0, p):
        sol = solve(y0, p, t1=1 + p[0], adaptive=False, saveat=dx.SaveAt(**what), max_steps=64)
        return sol.ts, sol.ys

    return case


def saved_alike(y0, p):
    sol = solve(y0, p, adaptive=False, saveat=dx.SaveAt(steps=True))
    return sol.ts, sol.ys


def gradient(case):
    def loss(p, y0):
        leaves = jax.tree.leaves(case(y0, p))
        return sum(jnp.sum(jnp.where(jnp.isfinite(x), x, 0) ** 2) for x in leaves)

    return lambda y0, p: jax.grad(loss, argnums=(0, 1))(p, y0)


def tree(p, shape=(2,), levy_area=dx.BrownianIncrement):
    return dx.VirtualBrownianTree(0.0, 1.0, 1e-2, shape, key_of(p), levy_area)


def unsafe(p, shape=(2,), levy_area=dx.BrownianIncrement):
    return dx.UnsafeBrownianPath(shape, key_of(p), levy_area)


def sde(solver, path=tree, area=dx.BrownianIncrement, additive=False, **options):
    def case(y0, p):
        spread = lambda t, y, p: 0.1 * jnp.diag(p[:2] if additive else jnp.cos(y))
        noise = dx.ControlTerm(spread, path(p, levy_area=area))
        terms = dx.MultiTerm(dx.ODETerm(lotka), noise)
        return solve(y0, p, solver, terms, 1.0, 1 / 16, **{"adaptive": False, **options}).ys

    return case


def noise_by_the_clock(t0, t1, dt0, **options):
    """The path's key takes the bits of each time, and these times are rounded."""

    def case(y0, p):
        noise = dx.ControlTerm(lambda t, y, p: 0.1 * jnp.diag(y), unsafe(p))
        terms, adjoint = dx.MultiTerm(dx.ODETerm(lotka), noise), dx.ForwardMode()
        return dx.diffeqsolve(terms, dx.Euler(), t0, t1, dt0, y0, p, adjoint=adjoint, **options).ys

    return case


def langevin(solver):
    def case(y0, p):
        path = tree(p, levy_area=dx.SpaceTimeTimeLevyArea)
        friction = 8 * p[:2]  # with less, the solvers' closed forms cancel most digits
        drift = dx.UnderdampedLangevinDriftTerm(friction, p[2:], lambda x, _: 2 * x)
        terms = dx.MultiTerm(drift, dx.UnderdampedLangevinDiffusionTerm(friction, p[2:], path))
        return solve((y0, 0 * y0), None, solver, terms, 1.0, 1 / 8, adaptive=False).ys

    return case


def imex(solver):
    terms = dx.MultiTerm(dx.ODETerm(lotka), dx.ODETerm(lambda t, y, p: -p[0] * y))
    return ode(solver=solver, terms=terms)


def symplectic(y0, p):
    terms = dx.ODETerm(lambda t, v, p: v), dx.ODETerm(lambda t, x, p: -p[0] * jnp.sin(x))
    return solve((y0[0], y0[1]), p, dx.SemiImplicitEuler(), terms, adaptive=False).ys


def until(condition, root_finder=None):
    def case(y0, p):
        sol = solve(y0, p, t1=5.0, adaptive=False, event=dx.Event(condition, root_finder))
        return sol.ts, sol.ys, sol.event_mask, sol.result._value

    return case


def dense(y0, p):
    return solve(y0, p, saveat=dx.SaveAt(dense=True), max_steps=64).evaluate(p[1])


def states(y0, p):
    saveat = dx.SaveAt(t1=True, solver_state=True, controller_state=True, made_jump=True)
    sol = solve(y0, p, t1=1 + p[0], adaptive=False, saveat=saveat)
    return sol.ys, sol.solver_state, sol.made_jump


def subs(y0, p):
    energy = dx.SubSaveAt(ts=TIMES, fn=lambda t, y, p: jnp.sum(y**2))
    return solve(y0, p, saveat=dx.SaveAt(subs=[energy, dx.SubSaveAt(t0=True, t1=True)])).ys


def controlled(interpolation):
    def case(y0, p):
        signal = jnp.sin(p[:2] * TIMES[:, None])
        if interpolation is dx.CubicInterpolation:
            signal = dx.backward_hermite_coefficients(TIMES, signal)
        field = lambda t, y, p: 0.5 * jnp.outer(jnp.cos(y), p[2:])
        terms = dx.ControlTerm(field, interpolation(TIMES, signal)).to_ode()
        return solve(y0, p, terms=terms, dt0=0.07, adaptive=False).ys

    return case


def as_tree(y0, p):
    field = lambda t, y, p: {"x": y["v"], "v": -p[0] * y["x"] - p[1] * y["v"]}
    return solve({"x": y0[0], "v": y0[1]}, p, terms=dx.ODETerm(field)).ys


def in_a_scan(y0, p):
    kick = lambda y, _: (solve(y, p, t1=0.5).ys[0] * 0.9,) * 2
    return jax.lax.scan(kick, y0, length=3)[1]


def checked_in_a_scan(y0, p):
    """The vector field checks what the scan carries."""
    terms = dx.ODETerm(lambda t, y, p: lotka(t, y, eqx.error_if(p, p < 0, "a negative rate")))

    def fade(state, _):
        y = solve(*state, dx.Kvaerno3(), terms, t1=0.5).ys[0]
        return (y, state[1] * 0.9), y

    return jax.lax.scan(fade, (y0, p), length=3)[1]


def too_few_steps(y0, p):
    sol = solve(y0, p, t1=2 * p[0], adaptive=False, max_steps=45, throw=False)
    return sol.ys, sol.result._value, sol.stats["num_steps"]


ADAPTIVE = "Heun Midpoint Ralston Bosh3 Tsit5 Dopri5 Dopri8 ReversibleHeun"
IMPLICIT = "ImplicitEuler Kvaerno3 Kvaerno4 Kvaerno5"
NEWTON = optx.Newton(1e-5, 1e-5)
SPACE_TIME = {"area": dx.SpaceTimeLevyArea}
ITO_AND_STRATONOVICH = (
    "Euler Heun EulerHeun Midpoint ReversibleHeun ItoMilstein StratonovichMilstein"
)

CASES = {
    **{name: ode(solver=getattr(dx, name)()) for name in f"{ADAPTIVE} {IMPLICIT}".split()},
    **{
        f"{name}_fixed": ode(solver=getattr(dx, name)(), adaptive=False)
        for name in ["Euler", "Heun", "Tsit5", "LeapfrogMidpoint"]
    },
    **{name: imex(getattr(dx, name)()) for name in ["Sil3", "KenCarp3", "KenCarp4", "KenCarp5"]},
    "SemiImplicitEuler": symplectic,
    "HalfSolver": ode(solver=dx.HalfSolver(dx.Heun())),
    "Kvaerno3_fixed_newton": ode(solver=dx.Kvaerno3(root_finder=NEWTON), adaptive=False),
    "first_step_chosen": ode(dt0=None),
    "backwards": ode(t1=-1.0, dt0=-0.05),
    "pid": ode(
        stepsize_controller=dx.PIDController(
            1e-4, 1e-6, pcoeff=0.3, icoeff=0.4, dcoeff=0.1, dtmin=1e-4, dtmax=0.3
        )
    ),
    "jumps": ode(
        stepsize_controller=dx.ClipStepSizeController(PID, step_ts=[0.3, 1.1], jump_ts=[0.7])
    ),
    "step_to": ode(dt0=None, stepsize_controller=dx.StepTo(TIMES)),
    "tree_of_states": as_tree,
    "in_a_scan": in_a_scan,
    "checked_in_a_scan": checked_in_a_scan,
    "time_checked": ode(terms=dx.ODETerm(in_time)),
    "too_few_steps": too_few_steps,
    "save_ts": ode(saveat=dx.SaveAt(ts=TIMES)),
    "save_t0_t1": saving(t0=True, t1=True),
    "save_steps": saving(steps=True),
    "save_every_third": saving(steps=3, t1=True),
    "save_ts_and_steps": saving(ts=TIMES[:15], steps=True),
    "save_shared_steps": saved_alike,
    "save_dense": dense,
    "save_states": states,
    "save_subs": subs,
    "event": until(lambda t, y, args, **_: y[0] > 1.3),
    "event_root": until(lambda t, y, args, **_: y[0] - 1.6 * args[0], NEWTON),
    "steady_state": ode(
        terms=dx.ODETerm(lambda t, y, p: p[:2] - 3 * y),
        t1=jnp.inf,
        event=dx.Event(dx.steady_state_event()),
    ),
    "linear_control": controlled(dx.LinearInterpolation),
    "cubic_control": controlled(dx.CubicInterpolation),
    **{f"sde_{name}": sde(getattr(dx, name)()) for name in ITO_AND_STRATONOVICH.split()},
    **{
        f"sde_{name}": sde(getattr(dx, name)(), additive=True, **SPACE_TIME)
        for name in ["SEA", "SRA1", "ShARK"]
    },
    **{
        f"sde_{name}": sde(getattr(dx, name)(), **SPACE_TIME)
        for name in ["GeneralShARK", "SlowRK", "SPaRK"]
    },
    **{f"sde_{name}": langevin(getattr(dx, name)(1.1)) for name in ["ALIGN", "ShOULD", "QUICSORT"]},
    "sde_unsafe": sde(dx.Euler(), unsafe, adjoint=dx.ForwardMode()),
    "sde_unsafe_direct": sde(dx.Heun(), unsafe, adjoint=dx.DirectAdjoint()),
    "sde_unsafe_decimal": noise_by_the_clock(0.3, 2.0, 0.01),
    "sde_unsafe_backwards": noise_by_the_clock(1.0, 0.0, -0.03),
    "sde_unsafe_event": noise_by_the_clock(
        0, 3, 0.1, event=dx.Event(lambda t, y, args, **_: y[0] > 1.4)
    ),
    "sde_adaptive": sde(
        dx.HalfSolver(dx.Heun()), stepsize_controller=dx.PIDController(1e-2, 1e-2, dtmin=2e-2)
    ),
    "gradient": gradient(ode()),
    "gradient_fixed": gradient(ode(solver=dx.Heun(), adaptive=False)),
    "gradient_few_checkpoints": gradient(
        ode(solver=dx.Heun(), adjoint=dx.RecursiveCheckpointAdjoint(3))
    ),
    "gradient_save_ts": gradient(ode(saveat=dx.SaveAt(ts=TIMES))),
    "gradient_save_steps": gradient(saving(steps=True)),
    "gradient_implicit": gradient(ode(solver=dx.Kvaerno3())),
    "gradient_checked": gradient(ode(terms=dx.ODETerm(in_time))),
    "gradient_event": gradient(lambda *lane: CASES["event_root"](*lane)[:2]),
    "gradient_sde": gradient(sde(dx.Euler())),
    "gradient_backsolve": gradient(ode(adjoint=dx.BacksolveAdjoint())),
    "forward_mode": lambda y0, p: jax.jacfwd(ode(adjoint=dx.ForwardMode()), 1)(y0, p),
}
