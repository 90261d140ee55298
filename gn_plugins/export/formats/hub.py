"""A folder for the Hugging Face Hub: the weights as safetensors, the config, and a model card."""

import json
import re
from pathlib import Path

import safetensors.torch

from ...config import flatten
from ...data.records import Json
from ...errors import InputError
from ...files import write_json
from ...tasks import task_of
from ...tasks.results import scores_in
from ...weights.decode import OUR_METADATA
from ...weights.provenance import describe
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
_PIPELINES = {
    "coco": "object-detection",
    "image": "image-classification",
    "video": "video-classification",
    "segments": "image-segmentation",
}


def write_hub(subject: Subject, folder: Path) -> None:
    """gn_plugins itself runs this format."""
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
    record = describe(cfg, subject.model, task_of(cfg).recorded_keys(cfg)) | {
        "threshold": subject.best_threshold
    }
    content: Json = {"gn_plugins": record, "config": config, "trained_on": subject.trained_on}
    tensors = {
        name: tensor.cpu().contiguous().clone()
        for name, tensor in subject.model.state_dict().items()
    }
    (folder / "model.safetensors").write_bytes(
        safetensors.torch.save(tensors, {OUR_METADATA: json.dumps(content)})
    )
    write_json(folder / "config.json", config, indent=1)
    (folder / "README.md").write_text(_card(subject), encoding="utf-8")


def _card(subject: Subject) -> str:
    cfg, results = subject.cfg, subject.results
    task, start = task_of(cfg), cfg.MODEL.INITIAL_WEIGHTS
    head = ["library_name: gn-plugins", "tags: [group-normalization, detectron2]"]
    head += [f"pipeline_tag: {_PIPELINES[task.kind]}"] if task.kind in _PIPELINES else []
    head += (
        [f"base_model: {found[1]}"]
        if (found := re.fullmatch(r"hf://([\w.-]+/[\w.-]+)", start))
        else []
    )
    scores = [
        f"- {title}: {score:.1f}"
        for title, (kind, name) in task.headlines.items()
        if kind in results and (score := scores_in(results, kind).get(name)) is not None
    ]
    scored_on = (
        "files that it was trained on"
        if "seen_in_training" in results
        else "the run's validation data"
    )
    lines = [
        *(
            "---",
            *head,
            "---",
            "",
            f"# {task.model_name[0].upper()}{task.model_name[1:]} trained with gn-plugins",
            "",
        ),
        *("## Use", "", "```python", "import gn_plugins", ""),
        'model = gn_plugins.load("hf://ORGANISATION/NAME")  # or the path of this folder',
        *(f'result = model("{"video.mp4" if task.kind == "video" else "photo.jpg"}")', "```", ""),
        *(
            "## Scores",
            "",
            *(
                [f"These are on {scored_on}.", "", *scores]
                if scores
                else ["It has not been scored."]
            ),
            "",
        ),
        *(
            "## Classes",
            "",
            *(f"{label}. {_as_text(name)}" for label, name in enumerate(cfg.MODEL.CLASS_NAMES)),
        ),
    ]
    return "\n".join(lines) + "\n"


def _as_text(name: str) -> str:
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(str(name).split()))
