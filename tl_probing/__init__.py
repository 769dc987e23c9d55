"""From "it is decodable" to "the model uses it", on TransformerLens models, with the controls built in."""

import lazy_loader

# `__init__.pyi` lists the public names. Each is imported on first use, so `--help` need not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
