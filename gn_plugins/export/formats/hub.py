"""A folder for the Hugging Face Hub: the weights as safetensors, the config and a model card."""

import re
from pathlib import Path

from ...config import flatten
from ...data.records import Json
from ...errors import InputError
from ...files import write_json
from ...tasks import task_of
from ...tasks.results import scores_in
from ...weights.convert.saving import save_with_record
from ...weights.decode import OUR_METADATA
from ...weights.describe import describe
from ..subject import Subject

# The others name the user's files and folders, or this machine.
_SECTIONS = ("VERSION", "MODEL.", "INPUT.", "TEST.", "SOLVER.")
_PRIVATE = (
    "MODEL.WEIGHTS",
    "MODEL.INITIAL_WEIGHTS",
    "MODEL.TRAINED_WEIGHTS",
    "MODEL.DEVICE",
    "TEST.EXPECTED_RESULTS",
)
_CARD = """\
---
library_name: gn-plugins
tags: [group-normalization, detectron2]
{metadata}---

# Trained with gn-plugins: {name}

## Use

```python
import gn_plugins

model = gn_plugins.load("hf://ORGANISATION/NAME")  # or the path of this folder
result = model("{example}")
```

## Scores

{scores}
## Classes

{classes}{licence}"""
_LICENCE = """
## Licence

The model derives from published weights, whose licence is {}.
"""


def write_hub(subject: Subject, folder: Path) -> None:
    """Writes model.safetensors, config.json and README.md, which gn_plugins itself loads."""
    cfg = subject.cfg
    if cfg.MODEL.PYTHON_CONFIG:
        raise InputError(
            "A model that a Python config builds needs that code, so it has no hub format."
        )
    config = {
        key: value
        for key, value in flatten(cfg).items()
        if key.startswith(_SECTIONS) and key not in _PRIVATE
    }
    record = describe(cfg, subject.model, task_of(cfg).config.recorded_keys(cfg))
    record["threshold"] = subject.best_threshold
    content: Json = {"gn_plugins": record, "config": config, "trained_on": subject.trained_on}
    save_with_record(subject.model, folder / "model.safetensors", OUR_METADATA, content)
    write_json(folder / "config.json", config, indent=1)
    (folder / "README.md").write_text(_card(subject), encoding="utf-8")


def _card(subject: Subject) -> str:
    cfg = subject.cfg
    task = task_of(cfg)
    metadata = ""
    if task.hub_pipeline:
        metadata += f"pipeline_tag: {task.hub_pipeline}\n"
    base_model = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)", cfg.MODEL.INITIAL_WEIGHTS)
    if base_model:
        metadata += f"base_model: {base_model[1]}\n"

    scores = ""
    for title, (kind, name) in task.headlines.items():
        score = scores_in(subject.results, kind).get(name)
        if score is not None:
            scores += f"- {title}: {score:.1f}\n"
    if not scores:
        scores = "It has not been scored.\n"
    elif "seen_in_training" in subject.results:
        scores = f"These are on files that it was trained on.\n\n{scores}"
    else:
        scores = f"These are on the run's validation data.\n\n{scores}"

    classes = [f"{i}. {_escape_markdown(name)}\n" for i, name in enumerate(cfg.MODEL.CLASS_NAMES)]
    return _CARD.format(
        metadata=metadata,
        name=task.model_name,
        example="video.mp4" if subject.example.ndim == 4 else "photo.jpg",
        scores=scores,
        classes="".join(classes),
        licence=_LICENCE.format(cfg.MODEL.LICENCE) if cfg.MODEL.LICENCE else "",
    )


def _escape_markdown(name: str) -> str:
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(str(name).split()))
