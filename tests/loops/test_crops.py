"""A slice that cuts the padding off a loop's results joins the loop's kernel."""

import jax.numpy as jnp
import pytest
from jax import lax

from loops.loop_checks import LANES, STEPS, assert_fuses, normal

pytestmark = pytest.mark.usefixtures("backend")


def smooth(xs):
    return lax.scan(lambda h, x: (jnp.tanh(h + x),) * 2, xs[0], xs)[1]


@pytest.mark.parametrize(
    "after",
    [
        lambda ys, xs: ys[:-2, :-3],
        lambda ys, xs: ys.T.reshape(-1)[:-7],
        lambda ys, xs: (ys[:-1] * xs[1:])[::-1].T,
    ],
)
def test_a_crop_takes_no_kernel(launches, after):
    assert_fuses(launches, lambda xs: after(smooth(xs), xs), normal(STEPS, LANES))


def test_what_is_cut_off_stays_out_of_later_work(launches):
    def function(xs):
        kept = smooth(xs)[:, :-3]
        return 2 * kept.reshape(-1), jnp.pad(kept, ((0, 0), (0, 3))), kept.sum(1)

    assert_fuses(launches, function, normal(STEPS, LANES), others=3)
