"""hotloop's decode loop for transformers models: `model.generate(custom_generate=generate)`."""

try:
    import transformers as _  # noqa: F401
except ModuleNotFoundError as error:
    error.msg += ': install it with `pip install ".[models]"` in a clone of hotloop'
    raise

from hotloop.hf.generation import Output, generate
from hotloop.hf.path_selection import ARCHITECTURES

__all__ = ["ARCHITECTURES", "Output", "generate"]
