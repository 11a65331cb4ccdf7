"""The text half of an image-text model of the SigLIP family. Its image half is a `Backbone`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.functional import normalize

from weakshot.core.errors import UsageError
from weakshot.core.models.backbones.spec import CONFIG, fetch_weights, read_object

FAMILY = "siglip"
"""transformers' `model_type` of SigLIP and of fixed-size SigLIP 2. Their pooled image features are
already in the texts' space, which is not so for CLIP."""
_BATCH = 32


class TextTower(NamedTuple):
    """The local files of a model that has been found but not yet loaded."""

    config: Path
    tokenizer: Path
    tokenizer_config: Path
    weights: tuple[Path, ...]

    @classmethod
    def fetched(cls, fetch: Callable[[str], Path]) -> "TextTower":
        """Gather the files. `fetch` takes a file's name, and returns its local path."""
        if (kind := read_object(fetch(CONFIG)).get("model_type")) != FAMILY:
            raise UsageError(f"It is a {kind or 'timm'} model, and only SigLIP's read names.")
        names = (CONFIG, "tokenizer.json", "tokenizer_config.json")
        config, tokenizer, options = map(fetch, names)
        return cls(config, tokenizer, options, fetch_weights(fetch))

    def embed(self, texts: Sequence[str], *, bfloat16: bool) -> tuple[Tensor, float]:
        """Return the texts' unit embeddings [n, E], and the logits that a unit of cosine is worth.

        It runs on the CPU, and cuts each text at the model's length of about 50 words.
        """
        from tokenizers import Tokenizer

        model, tokenizer = self._load(), Tokenizer.from_file(str(self.tokenizer))
        length, pad = model.config.max_position_embeddings, self._pad_token()
        # SigLIP was trained on lower-case text, padded to its full length and without a mask.
        tokenizer.enable_truncation(length)
        tokenizer.enable_padding(length=length, pad_id=tokenizer.token_to_id(pad), pad_token=pad)
        ids = torch.tensor([tokenizer.encode(text.lower()).ids for text in texts])
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            parts = [model(input_ids=batch).pooler_output.float() for batch in ids.split(_BATCH)]
        return normalize(torch.cat(parts)), self._scale()

    def _load(self) -> Any:
        import transformers

        from weakshot.core.models.backbones.transformers_models import quiet

        with quiet():  # It would list the image tower's weights as unused.
            return transformers.SiglipTextModel.from_pretrained(
                self.weights[0].parent,
                config=transformers.SiglipConfig.from_dict(read_object(self.config)).text_config,
                dtype=torch.float32,
                use_safetensors=True,
            ).eval()

    def _pad_token(self) -> str:
        return read_object(self.tokenizer_config)["pad_token"]

    def _scale(self) -> float:
        for path in self.weights:
            with safe_open(path, "pt") as file:
                if "logit_scale" in file.keys():  # noqa: SIM118
                    return float(file.get_tensor("logit_scale").exp())
        raise UsageError(f"{self.weights[0].parent} holds no text tower. Copy the whole model.")
