"""What the pickles of mtt 0.1 hold, where that differs from today's names and classes."""

from collections.abc import Callable
from typing import Any

from mtt.saving._migration import MOVED_IN_BLOCK

Fields = dict[str, Any]
StandIn = Callable[[str, Fields], object]  # makes an object of mtt's from its name and its fields

# A class or a function is known by its own name, unless it is listed here with its package.
NAMES = {
    ("_util", "_Call"): "Call",
    ("_util", "Part"): "Submodule",
    ("evaluation", "Measures"): "MeasurePair",
    ("models", "Block"): "PlainBlock",
    ("sequence", "Block"): "SequenceBlock",
    ("sequence", "exact_gelu"): "mtt.exact_gelu",
    ("sklearn", "Encoder"): "ShapeEncoder",
    ("tasks", "Examples"): "StoredExamples",
    ("theory", "squared_relu"): "mtt.squared_relu",
    ("transport", "Custom"): "CustomCost",
    ("transport", "Entropic"): "EntropicCoupling",
    ("transport", "Exact"): "ExactCoupling",
    ("transport", "Squared"): "SquaredEuclidean",
}

# These classes were pickled as a row of values, in this order.
FIELDS = {
    "Approximation": "measure error",
    "Columns": "group points weight",
    "Compression": "measure cost",
    "FitResult": "model history stopped best",
    "Form": "x_is_atoms y_has_rows",
    "Gaussian": "mean covariance",
    "Guesses": "prediction target weights cross_entropy",
    "Isometry": "encoder roots max_atoms",
    "MeasurePair": "prediction target",
    "Normal": "mean deviation",
    "Plan": "head loss octaves atoms target_atoms batch_size x y c scale squash model space width "
    "depth heads members steps max_atoms optimizer learning_rate noise",
    "Potentials": "f g",
    "Probe": "a c gap",
    "Recovered": "measure residual",
    "Roots": "axes basis",
    "Rows": "prediction target weights deviation",
    "Scale": "centre spread",
    "Steepest": "mu constant",
    "WorstCase": "mu x error",
    "WorstCausalCase": "mu x time error",
}

# These classes are gone. Each becomes a dict of its fields, for the migration of its owner.
REMOVED = {"Form", "Guesses", "Plan", "Rows"}

BLOCKS = {"PlainBlock", "SequenceBlock", "GeometricBlock"}


def in_todays_classes(name: str, fields: Fields, make: StandIn) -> tuple[str, Fields]:
    """Return the name and the attributes that an old object has among today's classes."""
    if name in ("Chain", "Compiled"):
        return name, fields | {"layers": tuple(fields["maps"][i] for i in fields["order"])}
    if name == "GeometricBlock":
        return "Block", _geometric_block(fields, make)
    if name in BLOCKS:
        return "Block", _plain_block(fields, make)
    return name, fields


def parts_among(fields: Fields) -> Fields:
    """Return the attributes to set on a model once it is built."""
    return {
        name: value
        for name, value in fields.items()
        if value is not None and not name.startswith("_pytree") and not _is_derived(name, fields)
    }


def _is_derived(name: str, fields: Fields) -> bool:
    """Return whether this is an argument that a chain or a block keeps under another name."""
    return (name == "layers" and "order" in fields) or (name == "norm" and "mlp_norm" in fields)


def _plain_block(fields: Fields, make: StandIn) -> Fields:
    """Return the attributes of the `Block` that replaces a network's or a sequence model's."""
    parts = {MOVED_IN_BLOCK.get(name, name): value for name, value in fields.items()}
    rule = {name: parts.pop(name) for name in ("norm_first", "dropout") if name in parts}
    return parts | {"norm": parts["mlp_norm"], "residual": make("Residual", rule)}


def _geometric_block(fields: Fields, make: StandIn) -> Fields:
    """Return the attributes of the `Block` that replaces a geometric one."""
    space, up = fields["space"], fields["up"]
    sizes = {"space": space, "width": up.in_features, "hidden": up.out_features}
    layers = {name: fields[name] for name in ("up", "gate", "down")}
    norm = make("SoftNorm", {})
    return {
        "mixer": fields["mixer"],
        "mlp": make("GatedMLP", sizes | layers),
        "norm": norm,
        "mlp_norm": norm,
        "residual": make("SpatialResidual", {"space": space}),
    }
