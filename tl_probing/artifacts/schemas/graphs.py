"""The saved keys of the graph study's results."""

from tl_probing.artifacts.schemas.schema import RESULT_KEYS, AddKeys, Schema

SCHEMAS = {
    "belief comparison": Schema(f"{RESULT_KEYS} fits"),
    "belief fit": Schema(f"{RESULT_KEYS} model params lambda_interval converged"),
    "belief model": Schema("name complexity early fitted_p0_graphs", migrations=(AddKeys(fitted_p0_graphs=[]),)),
    "family erasure": Schema(f"{RESULT_KEYS} draws probes check erasers"),
    "graph conclusion": Schema(f"{RESULT_KEYS} answer reason"),
    "graph patching": Schema(f"{RESULT_KEYS} gaps"),
    "graph steering": Schema(f"{RESULT_KEYS} draws vectors"),
    "induction ablation": Schema(f"{RESULT_KEYS} draws heads"),
    "neighbour curves": Schema(RESULT_KEYS),
    "node geometry": Schema(f"{RESULT_KEYS} layouts"),
    "node layout": Schema("walks walked site length words edges means"),
    "withheld edges": Schema(RESULT_KEYS),
}
