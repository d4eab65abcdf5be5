"""The migration from format 1, which named Python classes and left its constants in the code of release 0.1.0."""

import ast
import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..base.records import USER, Record

_PARTS = {
    "Bank": "detector_set",
    "Calibration": "calibration",
    "CholeskyWhitening": "cholesky_whitening",
    "Frames": "frames",
    "Fusion": "fusion",
    "Gaussians": "gaussians",
    "Kernel": "kernel",
    "KernelProjection": "kernel_projection",
    "Learned": "scorer",
    "Likelihood": "likelihood",
    "LowRankWhitening": "low_rank_whitening",
    "ModuleList": "list",
    "Nearest": "nearest",
    "PreImageResidual": "pre_image_residual",
    "Projection": "projection",
    "Residual": "residual",
}
_DETECTORS = {
    "ClassMahalanobis": "class_mahalanobis",
    "ClassPCAResidual": "class_pca_residual",
    "DIME": "dime",
    "DWithin": "d_within",
    "DeepMahalanobis": "deep_mahalanobis",
    "Energy": "energy",
    "FDBD": "fdbd",
    "GEN": "gen",
    "KNN": "knn",
    "KPCAGaussian": "kpca_gaussian",
    "KPCAMixture": "kpca_mixture",
    "KPCAResidual": "kpca_residual",
    "MCDropout": "mc_dropout",
    "Mahalanobis": "mahalanobis",
    "MaxSoftmax": "max_softmax",
    "NormalizedMahalanobis": "normalized_mahalanobis",
    "PCAGaussian": "pca_gaussian",
    "PCAMixture": "pca_mixture",
    "PCAResidual": "pca_residual",
    "RegularizedMahalanobis": "regularized_mahalanobis",
    "RelativeMahalanobis": "relative_mahalanobis",
    "ViM": "vim",
}
_TYPES = _PARTS | {kind: f"detector/{name}" for kind, name in _DETECTORS.items()}


def migrated_header(header: dict[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    plan, settings = header["plan"], header["settings"]
    for tap in plan["taps"]:
        tap["constants"] = {"cells": 4, "floor": 0.01} if tap["pooling"] == "layout" else {}
    if plan["labels"]:
        plan["labels"]["per_position"] = plan["labels"].pop("per_token")
    if settings["detectors"]:
        pairs = (text.split(" {", 1) for text in settings["detectors"])
        settings["detectors"] = [{"name": name, "parameters": _parameters("{" + rest)} for name, rest in pairs]
    return {
        "plan": plan,
        "fingerprint": {"weights": header["fingerprint"]},
        "conditions": {},
        "scorer": migrated_scorer(json.loads(bytes(tensors["_extra_state"].tolist())), ""),
        "settings": settings,
        "notes": [],
    }


def _parameters(text: str) -> dict[str, Any] | None:
    try:
        return json.loads(json.dumps(ast.literal_eval(text)))
    except ValueError:  # an infinity or a NaN is no literal; the name alone then tells the detector
        return None


def migrated_scorer(extra_state: Mapping[str, Any], prefix: str) -> Record | None:
    """Return the record of an `OODScorer`'s state dict, whose tensors keep their keys."""
    if not extra_state["learned"]:
        return None
    record = _record(extra_state["learned"], f"{prefix}learned.")
    parameters, parts = record["parameters"], record["parts"]
    parameters.pop("tokens", None)
    parameters |= {"rate": extra_state["false_alarm_rate"], "groups": None, "objection": None, "explainer": None}
    parts["detectors"] = parts.pop("bank")
    if "tokens" in parts:
        parts["positions"] = parts.pop("tokens")
    else:
        parameters["positions"] = None
    for fusion in (parts[level]["parts"]["fusion"] for level in ("rows", "positions") if level in parts):
        weights = parts["detectors"]["parameters"]["weights"]
        groups = sorted({group for column in weights for group in column})
        count = fusion["tensors"].get("offsets", {"shape": [1]})["shape"][0]
        fusion["parameters"]["groups"] = groups if len(groups) == count else [""] * count
    return record


def _record(description: Mapping[str, Any], prefix: str) -> Record:
    kind, values = description["kind"], dict(description["values"])
    if kind == "Bank":
        tokens = values["token_layers"]
        shapes: Any = {name: [width, int(name in tokens), []] for name, width in values["widths"].items()}
        kept = {name: values[name] for name in ("summary", "keys", "weights")}
        values = kept | {"shapes": shapes, "layer_names": values["layers"], "centres": None}
    elif kind == "Fusion":
        lone = len(values["columns"]) == 1
        values |= {"sharpness": 2.0, "rounding": 0.0 if lone else 2e-5, "lone": lone}
    elif kind == "Nearest":
        values["group_size"] = 64 * values.pop("grouped")
    elif "epsilon" in values and "nearest" in description["children"]:  # DeepMahalanobis, or a user's subclass
        values["step"] = 1e-3 if values["epsilon"] is None else values["epsilon"]
    record = {
        "type": _TYPES.get(kind, USER),
        "version": 1,
        "parameters": values,
        "tensors": {name: {"key": prefix + name, "shape": shape} for name, shape in description["shapes"].items()},
        "parts": {name: _record(child, f"{prefix}{name}.") for name, child in description["children"].items()},
    }
    return record | {"class": {"name": kind.removeprefix("user.")}} if record["type"] == USER else record
