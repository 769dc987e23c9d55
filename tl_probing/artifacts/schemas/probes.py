"""The saved keys of probes."""

from tl_probing.artifacts.schemas.schema import CLASSIFIER_KEYS, OPTIONAL_ESTIMATOR_KEYS, AddKeys, Schema

SCHEMAS = {
    "ccs": Schema(
        "n_restarts penalty seed tol max_iter transfer",
        fitted=f"{CLASSIFIER_KEYS} coef_ intercept_ yes_mean_ no_mean_ loss_ restarts_ sign_ oriented_ "
        "wording_means_ scale_",
        migrations=(AddKeys(wording_means_=None, scale_=None),),
    ),
    "linear probe": Schema(
        "C class_weight choose_by cv seed tol max_iter transfer",
        fitted=f"{CLASSIFIER_KEYS} coef_ intercept_ mean_ C_ n_iter_",
        optional=OPTIONAL_ESTIMATOR_KEYS,
    ),
    "mean-difference probe": Schema(
        "class_weight transfer", fitted=f"{CLASSIFIER_KEYS} coef_ intercept_ mean_", optional=OPTIONAL_ESTIMATOR_KEYS
    ),
    "MLP probe": Schema(
        "width depth activation C class_weight n_seeds choose_by learning_rate patience max_iter seed transfer",
        fitted=f"{CLASSIFIER_KEYS} layers_ mean_ scale_ n_iter_",
        optional=OPTIONAL_ESTIMATOR_KEYS,
    ),
    "ridge probe": Schema(
        "alpha cv seed transfer",
        fitted="n_features_in_ provenance_ coef_ intercept_ alpha_ mean_",
        optional=OPTIONAL_ESTIMATOR_KEYS,
    ),
}
