"""The file suffixes that select a reader. This module imports nothing, so that the commands' `--help` stays fast."""

TREEBANK_SUFFIXES = (".conllu", ".conllup", ".conll")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
