"""Classifiers fitted to seeded data, as skl2onnx exports them by default: with an open batch and a ZipMap."""

from functools import partial

import numpy as np

from benchmarks.published.case import Case

FEATURES, CLASSES, BOUND = 20, 3, 256


def samples(count, seed):
    """Rows, and labels that follow from them with some noise."""
    random = np.random.default_rng(seed)
    rows = random.standard_normal((count, FEATURES), np.float32)
    scores = rows[:, :CLASSES] * rows[:, CLASSES : 2 * CLASSES] + rows[:, -CLASSES:]
    return rows, (scores + random.normal(0, 0.3, scores.shape)).argmax(1)


def export(name, file):
    from skl2onnx import to_onnx
    from sklearn import ensemble, linear_model, pipeline, preprocessing

    estimator = {
        "forest": ensemble.RandomForestClassifier(500, random_state=0),
        "boosting": ensemble.GradientBoostingClassifier(random_state=0),
        "logistic": pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()),
    }[name]
    rows, labels = samples(1000, seed=0)
    file.write_bytes(to_onnx(estimator.fit(rows, labels), rows[:1]).SerializeToString())


def exported(name, count, folder):
    if not (file := folder / "model.onnx").exists():
        export(name, file)
    shape = "--input-shape=X={},{}".format
    return Case(file, {"X": samples(count, seed=1)[0]}, shape(f"1..{BOUND}", FEATURES), shape(count, FEATURES))


MODELS = {
    f"{name}_{count}": partial(exported, name, count)
    for name in ("forest", "boosting", "logistic")
    for count in (1, 100)
}
