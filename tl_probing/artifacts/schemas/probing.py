"""The saved keys of probing results."""

from tl_probing.artifacts.schemas.schema import CLASSIFIER_KEYS, OPTIONAL_ESTIMATOR_KEYS, RESULT_KEYS, AddKeys, Schema

SCHEMAS = {
    "capacity sweep": Schema(f"{RESULT_KEYS} runs", migrations=(AddKeys(runs=[]),)),
    "ccs sweep": Schema(f"{RESULT_KEYS} probes best_site splits runs", migrations=(AddKeys(runs=[]),)),
    "description length": Schema(f"{RESULT_KEYS} curve runs", migrations=(AddKeys(runs=[]),)),
    "diagnosis": Schema(f"{RESULT_KEYS} linear mlp runs", migrations=(AddKeys(runs=[]),)),
    "multi-label probe sweep": Schema(
        f"{RESULT_KEYS} probes best_sites tried splits split_labels held_out baselines learning_curves runs"
    ),
    "mutual information": Schema(f"{RESULT_KEYS} runs", migrations=(AddKeys(runs=[]),)),
    "probe sweep": Schema(
        f"{RESULT_KEYS} probes best_site tried splits held_out baselines learning_curves runs",
        migrations=(AddKeys(runs=[]),),
    ),
    "ridge sweep": Schema(f"{RESULT_KEYS} probes best_site tried held_out runs", migrations=(AddKeys(runs=[]),)),
    "scikit-learn probe": Schema(
        "saved_states seed transfer",
        fitted=f"{CLASSIFIER_KEYS} calibration_ n_training_rows_ coefficient_count_ class_weighted_",
        optional=OPTIONAL_ESTIMATOR_KEYS,
    ),
    "scikit-learn regressor": Schema(
        "saved_states seed transfer", fitted="n_features_in_ provenance_ converged_", optional=OPTIONAL_ESTIMATOR_KEYS
    ),
    "transfer matrix": Schema(f"{RESULT_KEYS} runs", migrations=(AddKeys(runs=[]),)),
}
