"""Loads a reward model with the head that its format reads."""

from typing import Any

import torch
import transformers

from rollgym.devices import choose_device, torch_dtype
from rollgym.errors import InputError, first_line
from rollgym.scorers.formats import ScorerFormat


def load_head(name: str, layout: ScorerFormat, device: str | None, dtype: str) -> Any:
    precision = torch_dtype(dtype)
    device = choose_device(device)
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = _model_class(config, layout)
        model, report = kind.from_pretrained(name, config=config, dtype=precision, output_loading_info=True)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot load the scorer {name!r}: {first_line(error)}") from None
    # transformers would fill them at random, and the scores would look real.
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} has no weights for {missing[0]}, which this format would read. "
            f"It is a {', '.join(config.architectures or ['model of another kind'])}."
        )
    return model.to(device).eval()


def _model_class(config: Any, layout: ScorerFormat) -> Any:
    architectures = " ".join(config.architectures or ())
    if layout.candidates:
        if "Classification" in architectures or "RewardModel" in architectures:
            # With tied embeddings nothing would be missing.
            raise ValueError(f"it is a {architectures}, so it has no next token to read candidates from")
        return transformers.AutoModelForCausalLM
    if architectures == "Qwen2ForProcessRewardModel":
        config.num_labels = 2
        return _qwen_prm()
    if layout.step_tag:
        return transformers.AutoModelForTokenClassification
    return transformers.AutoModelForSequenceClassification


def _qwen_prm() -> Any:
    """The checkpoint brings its class as code to run. It is only Qwen2 with a head of two layers."""

    class QwenPrm(transformers.Qwen2PreTrainedModel):  # type: ignore[misc]
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            width = config.hidden_size
            self.model = transformers.Qwen2Model(config)
            self.score = torch.nn.Sequential(
                torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, 2)
            )
            self.post_init()

        def forward(self, **inputs: Any) -> Any:
            logits = self.score(self.model(**inputs, use_cache=False).last_hidden_state)
            return transformers.modeling_outputs.TokenClassifierOutput(logits=logits)

    return QwenPrm
