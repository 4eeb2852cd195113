"""The moving average against the weighted sum that it stands for."""

import pytest
import torch
from torch.testing import assert_close

from treadle.models.parameters import Role
from treadle.optim.ema import Ema

from support.optim import bound_optimizer, draw_parameters, set_gradients


@pytest.mark.parametrize("offload", [False, True])
def test_the_model_has_the_average_within_the_block_and_its_own_weights_after_an_error(offload):
    parameters = draw_parameters({"matrix": (5, 7)}, torch.float32)
    weight = parameters["matrix"].detach()
    optimizer = bound_optimizer(parameters, {"matrix": Role.MATRIX}, lr=0.1, offload=offload)
    ema = Ema(optimizer, decay=0.6)
    history = [weight.clone()]
    for step in range(3):
        optimizer.clear_gradients()
        set_gradients(parameters, step)
        optimizer.update(step)
        ema.update()
        history.append(weight.clone())
    average = 0.6**3 * history[0] + 0.4 * (0.6**2 * history[1] + 0.6 * history[2] + history[3])

    with pytest.raises(RuntimeError, match="evaluation failed"), ema.applied():
        assert_close(weight, average)
        raise RuntimeError("evaluation failed")

    assert torch.equal(weight, history[3])
    assert_close(ema.weights["matrix"], average)
