"""The options of `train lm`."""

from typing import Annotated, Literal

from ...common.options import Count, NotNegative, doc
from ..options import TrainOptions


class LMOptions(TrainOptions, kw_only=True, frozen=True):
    preset: Annotated[
        Literal["tiny", "small", "paper"] | None, doc("Shape and schedule of a new model. The default is small.")
    ] = None
    recipe: Annotated[
        Literal["ours", "paper"] | None,
        doc("How a new model starts and is optimised. The default is ours, except under the paper preset."),
    ] = None
    memory: Annotated[
        str | None, doc("The kind of memory and any of its parameters, as in fading,half_life=8. The default is noisy.")
    ] = None
    penalty: Annotated[
        NotNegative | None,
        doc("λ, the weight of the precision cost. The default is 0.01, or 0.0001 for a pretrained model."),
    ] = None
    noise: Annotated[bool | None, doc("Remember with noise, as a new model does. Without it is a plain GPT-2.")] = None
    context: Annotated[Count | None, doc("Tokens in a training block.")] = None
    decay_learning_rate: Annotated[
        NotNegative | None,
        doc("Peak learning rate of θ; 0 freezes it. By default θ rises only as fast as the weights can follow."),
    ] = None
    unwrap: Annotated[bool, doc("Join the hard-wrapped lines of each paragraph in text files.")] = False
    verbatim: Annotated[bool, doc("Take WikiText as it is stored, and not as articles in ordinary spelling.")] = False
