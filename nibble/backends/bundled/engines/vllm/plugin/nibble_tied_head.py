"""Runs inside vLLM's workers, where nibble may not be installed.

On the CPU, vLLM 0.32 multiplies by a packed copy of each matrix. A reload packs again only the layers that it loads,
and a head that is tied to the embeddings is never loaded, so it would go on with the old weights.
"""

from typing import Any


class Extension:
    def pack_head(self: Any) -> None:
        for layer in self.get_model().modules():
            if type(layer).__name__ == "ParallelLMHead":
                layer.quant_method.process_weights_after_loading(layer)
