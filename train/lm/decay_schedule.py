"""How fast θ may move. All of this is ours: the paper gives θ the weights' learning rate, for 16,000 steps.

Adam moves θ's raw value by about one learning rate a step, whatever the gradient. The objective cannot be left to
restrain it: a long memory costs far more than the cross-entropy that it saves, so ruining the model would pay.
"""

import torch
from torch import Tensor

# A new model. θ needs to travel about 8 for λ = 0.01 and 12 for λ = 1, and slows down as the penalty fades.
TRAVEL = 14.0
MOST_TIMES_WEIGHTS_RATE = 20.0
FASTEST_RATE = 0.1

# A trained model. Up to this penalty, in nats, θ follows the objective's own gradient.
FULL_PENALTY = 0.05
PENALTY_POWER = 0.25

BETAS = (0.9, 0.9)  # The penalty's gradient shrinks exponentially, so Adam must forget its past size quickly.
HALF_SPEED_GRADIENT = 0.15  # summed over heads, in nats. Below it θ slows down, instead of drifting past its optimum.


def new_model_rate(weights_rate: float, schedule_sum: float) -> float:
    """θ's peak learning rate. A short or slow run gets less travel, since its weights could not follow."""
    return min(TRAVEL / max(schedule_sum, 1), MOST_TIMES_WEIGHTS_RATE * weights_rate, FASTEST_RATE)


def adam_settings(heads: int) -> dict[str, object]:
    """For θ's group, given the number of heads in all layers."""
    return {"betas": BETAS, "eps": HALF_SPEED_GRADIENT / heads}


def paced(penalty: Tensor) -> Tensor:
    """The same value, with a gradient so much weaker that the cross-entropy's can stop θ before the noise does harm.

    θ then waits there, and rises as the weights adapt. A larger λ still pushes harder: 1.8 times for each factor of 10.
    """
    # The gradient is multiplied by (FULL_PENALTY / penalty)^0.75. Only the last term has one, and its value is 0.
    share = torch.clamp(penalty.detach() / FULL_PENALTY, min=1) ** (PENALTY_POWER - 1)
    return penalty.detach() + share * (penalty - penalty.detach())
