"""Effects and covariates in a checkpoint. Stored keys are string literals in this file."""

from typing import Any

from lagkernels.data.covariates import Covariate
from lagkernels.forecaster.effects.encoding import Encoding
from lagkernels.forecaster.effects.features import Design, Term
from lagkernels.forecaster.effects.model import Effects


def serialize_effects(
    effects: Effects, covariates: dict[str, Covariate]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the JSON object and the arrays by tensor key."""
    design = effects.design
    metadata = {
        "covariates": [
            {
                "name": name,
                "categories": encoding.categories,
                "center": encoding.center,
                "scale": encoding.scale,
                "knots": encoding.knots,
                "row_categories": covariates[name].categories,
            }
            for name, encoding in design.encodings.items()
        ],
        "region": design.region,
        "holidays": design.holiday_names,
        "step_days": design.step_days,
        "terms": [[term.source, term.kind, term.is_covariate] for term in effects.terms],
    }
    arrays = {"effects.centers": effects.centers, "effects.logarithmic": effects.log_mask}
    arrays |= {f"effects.coefficients.{i}": block for i, block in enumerate(effects.coefficients)}
    arrays |= {f"effects.rows.{i}": covariates[n].values for i, n in enumerate(design.encodings)}
    return metadata, arrays


def deserialize_effects(
    metadata: dict[str, Any], arrays: dict[str, Any]
) -> tuple[Effects, dict[str, Covariate]]:
    """Invert `serialize_effects`."""
    encodings, covariates = {}, {}
    for index, stored in enumerate(metadata["covariates"]):
        name, categories = stored["name"], stored["row_categories"]
        encodings[name] = Encoding(*(stored[k] for k in ("categories", "center", "scale", "knots")))
        rows = arrays[f"effects.rows.{index}"]
        covariates[name] = Covariate(rows, categories and tuple(categories))
    design = Design(encodings, metadata["region"], metadata["holidays"], metadata["step_days"])
    terms = [Term(*stored) for stored in metadata["terms"]]
    blocks = [arrays[f"effects.coefficients.{index}"] for index in range(len(terms))]
    centers, log_mask = arrays["effects.centers"], arrays["effects.logarithmic"]
    return Effects(design, terms, blocks, centers, log_mask), covariates
