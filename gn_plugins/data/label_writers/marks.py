"""What every format says of labels that a model made."""

MODEL_LABELLED = "model-labelled by gn-plugins, and not checked by a person"
