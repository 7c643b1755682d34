"""The scikit-learn and LightGBM models that stand opposite each jaxdr learner."""

import warnings


def models(learner, threads=None):
    """A regressor and a classifier, at their fastest settings that fit the same model.

    In parallel workers, give `threads=1`: LightGBM ignores joblib's limit, and then crawls.
    """
    from lightgbm import LGBMClassifier, LGBMRegressor
    from sklearn import linear_model as linear
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.ensemble import (
        RandomForestClassifier,
        RandomForestRegressor,
        StackingClassifier,
        StackingRegressor,
    )
    from sklearn.neural_network import MLPClassifier, MLPRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import SplineTransformer, StandardScaler

    def after(step, *estimators):
        return tuple(make_pipeline(step(), estimator) for estimator in estimators)

    warnings.simplefilter("ignore")
    search = {"scoring": "neg_log_loss"}
    if learner == "Stack":
        members = [models(name, threads) for name in ("GLM", "GAM", "Boosting")]
        regressors, classifiers = (
            list(zip("abc", kind, strict=True)) for kind in zip(*members, strict=True)
        )
        return (
            StackingRegressor(regressors, linear.LinearRegression(positive=True), cv=4),
            StackingClassifier(classifiers, linear.LogisticRegression(), cv=4),
        )
    network = {"early_stopping": True, "random_state": 0}
    return {
        "GLM": (linear.LinearRegression(), linear.LogisticRegression(solver="newton-cholesky")),
        "Lasso": after(
            StandardScaler,
            linear.LassoCV(),
            linear.LogisticRegressionCV(
                l1_ratios=[1], solver="saga", tol=1e-3, random_state=0, **search
            ),
        ),
        "GAM": after(
            lambda: SplineTransformer(extrapolation="linear"),
            linear.RidgeCV([10.0**power for power in range(-3, 4)]),
            linear.LogisticRegressionCV(l1_ratios=[0], solver="newton-cholesky", **search),
        ),
        "MLP": after(
            StandardScaler,
            TransformedTargetRegressor(MLPRegressor(**network), transformer=StandardScaler()),
            MLPClassifier(**network),
        ),
        "Boosting": tuple(
            kind(verbose=-1, n_jobs=threads) for kind in (LGBMRegressor, LGBMClassifier)
        ),
        "Sklearn": (
            RandomForestRegressor(30, min_samples_leaf=5, max_features=0.3),
            RandomForestClassifier(30, min_samples_leaf=5),
        ),
    }[learner]


def rust_models(learner):
    """dml-rs's built-in pair, if it has one."""
    import dml_rs

    return {
        "GLM": (dml_rs.Ols(), dml_rs.LogisticRegression()),
        "Lasso": (dml_rs.LassoCV(), dml_rs.LogisticRegressionCV()),
        "Boosting": (dml_rs.GradientBoostingRegressor(), dml_rs.GradientBoostingClassifier()),
    }.get(learner)
