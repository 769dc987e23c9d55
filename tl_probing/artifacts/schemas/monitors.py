"""The saved keys of sequence probes, monitors and their results."""

from tl_probing.artifacts.schemas.schema import CLASSIFIER_KEYS, RESULT_KEYS, AddKeys, Schema

_HEAD_PROBE = Schema(
    "n_heads C class_weight n_seeds learning_rate patience max_iter memory seed transfer",
    fitted=f"{CLASSIFIER_KEYS} weights_ intercept_ mean_ sign_ n_iter_ validation_",
)

SCHEMAS = {
    "attention probe": _HEAD_PROBE,
    "MultiMax probe": _HEAD_PROBE,
    "pooled probe": Schema(
        "pooling probe decay max_tokens seed transfer",
        fitted=f"{CLASSIFIER_KEYS} probe_ sign_ center_ slope_ intercept_ validation_",
    ),
    "conditional edit": Schema(
        "edit monitor width provenance monitor_pos monitor_during latch",
        attributes={"monitor_pos": "serialized_monitor_pos"},
    ),
    "familiar rows": Schema(
        "mean scale axes variances cutoff expected reference spread centres",
        attributes={
            "expected": "expected_outlier_rate",
            "reference": "group_features",
            "spread": "feature_std",
            "centres": "group_centers",
        },
    ),
    "monitor": Schema(
        "site positive probe provenance familiar trained_on used calibration costs aggregation operating_point",
        attributes={"familiar": "outlier_detector", "trained_on": "training_rows", "used": "used_rows"},
        migrations=(AddKeys(aggregation=None, operating_point=None),),
    ),
    "monitor check": Schema(f"{RESULT_KEYS} reliability roc", migrations=(AddKeys(roc=None),)),
    "monitor drift": Schema(RESULT_KEYS),
    "monitor readings": Schema("table texts monitor"),
    "used rows": Schema("texts groups exempt", migrations=(AddKeys(exempt=None),)),
}
