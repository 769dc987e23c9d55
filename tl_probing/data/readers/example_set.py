"""The small treebank that is bundled with the package."""

from pathlib import Path

from tl_probing.data.examples import Examples
from tl_probing.data.readers.treebank import read_conllu

EXAMPLE_FILE = Path(__file__).with_name("example.conllu")


def read_example() -> Examples:
    """Read short English sentences with a part of speech for each word: model-written and model-labeled.

    They are for trying the tools, and too few and too regular to support a finding.

    Returns:
        Examples with word rows, as `read_conllu` returns them.
    """
    return read_conllu(EXAMPLE_FILE, label="upos")
