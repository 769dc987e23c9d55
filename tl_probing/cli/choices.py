"""The values that the commands' options accept. They are listed here so that `--help` need not import torch."""

from enum import StrEnum


class Pooling(StrEnum):
    last = "last"
    first = "first"
    mean = "mean"
    max = "max"


class ProbeFamily(StrEnum):
    linear = "linear"
    mlp = "mlp"
    mean_difference = "mean-difference"
    ridge = "ridge"
    attention = "attention"
    multimax = "multimax"
    pooled_mean = "pooled-mean"
    pooled_max = "pooled-max"
    pooled_ema = "pooled-ema"


class MDLCode(StrEnum):
    online = "online"
    variational = "variational"


class Baseline(StrEnum):
    majority = "majority"
    token_identity = "token-identity"
    bag_of_words = "bag-of-words"
    length = "length"
    embeddings = "embeddings"
    random_weights = "random-weights"
    shuffled_layers = "shuffled-layers"


class Preset(StrEnum):
    quick = "quick"
    paper = "paper"


class Vocabulary(StrEnum):
    disjoint = "disjoint"
    overlapping = "overlapping"
    shared = "shared"


class DataType(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"
