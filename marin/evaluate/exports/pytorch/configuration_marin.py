"""The settings of a Marin model, for `transformers`. They are apart from the model so that they load without PyTorch.

The sizes that only this architecture has are in config.json under `marin.model`.
"""

from transformers import PretrainedConfig


class MarinConfig(PretrainedConfig):
    model_type = "marin"
