"""The tasks. Each registers itself, and nothing outside this package branches on one."""

from .base import (
    TASKS,
    Task,
    TaskConfig,
    TaskData,
    TaskEvaluator,
    TaskInference,
    TaskVisualizer,
    VideoAnnotator,
    register_task,
    task_for,
    task_of,
)
from .results import Results, Table

# A later one is asked first, so the task that takes any model comes first.
# isort: off
from .detection.task import Detection
from .detection.keypoints import Keypoints
from .segmentation.semantic import SemanticSegmentation
from .segmentation.panoptic import PanopticSegmentation
from .classification.images import ImageClassification
from .classification.videos import VideoClassification
from .classification.vectors import VectorClassification

__all__ = [
    "TASKS",
    "Detection",
    "ImageClassification",
    "Keypoints",
    "PanopticSegmentation",
    "Results",
    "SemanticSegmentation",
    "Table",
    "Task",
    "TaskConfig",
    "TaskData",
    "TaskEvaluator",
    "TaskInference",
    "TaskVisualizer",
    "VectorClassification",
    "VideoAnnotator",
    "VideoClassification",
    "register_task",
    "task_for",
    "task_of",
]
