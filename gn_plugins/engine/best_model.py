"""model_best.pth, which only a model that scores higher on the same data replaces."""

import logging
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from detectron2.config import CfgNode
from torch import nn

from ..data.dataset import Dataset
from ..errors import DamagedFile
from ..tasks import Results, task_of
from ..weights.read import read_checkpoint
from .distributed import World
from .inference import evaluate_model
from .run_folder import RunFolder

logger = logging.getLogger(__name__)


class BestModel:
    def __init__(
        self, cfg: CfgNode, folder: RunFolder, world: World, validation: list[Dataset]
    ) -> None:
        self.cfg, self.folder, self.world, self.validation = cfg, folder, world, validation
        self.score: float | None = None

    def exists(self) -> bool:
        return self.world.from_main(self.folder.best.exists)

    def offer(
        self, model: nn.Module, results: Results, weights: Callable[[], dict[str, Any]]
    ) -> None:
        if self.score is None and self.exists():
            self.score = self._score_saved(model)
        score = task_of(self.cfg).headline(results)
        if score is not None and (self.score is None or score > self.score):
            self.score = score
            self.world.from_main(lambda: self.folder.save(self.folder.best, weights()))

    def hand_back(self, model: nn.Module, results: Results) -> bool:
        """Puts the best weights into ``model`` and model_final.pth, if they beat the last ones."""
        last = task_of(self.cfg).headline(results)
        if self.score is None or last is None or self.score <= last:
            return False

        def exchange() -> dict[str, Any]:
            final, best = (
                read_checkpoint(self.folder.final),
                read_checkpoint(self.folder.best)["model"],
            )
            final["trainer"].setdefault(
                "last_model", final["model"]
            )  # A longer run goes on from these.
            self.folder.save(self.folder.final, final | {"model": best})
            return best

        model.load_state_dict(self.world.from_main(exchange))
        logger.info(
            f"An earlier step scored {self.score:.1f} and the last {last:.1f}, so the earlier model is kept."
        )
        return True

    def _score_saved(self, model: nn.Module) -> float | None:
        """After a resume it is scored again, since the data or the test settings may have changed."""
        try:
            saved = self.world.from_main(lambda: read_checkpoint(self.folder.best)["model"])
        except DamagedFile:
            logger.warning(f"{self.folder.best.name} is damaged, so it is replaced.")
            return None
        current = deepcopy(model.state_dict())
        try:
            model.load_state_dict(saved)
            return task_of(self.cfg).headline(
                evaluate_model(self.cfg, model, self.validation, self.world)[0].results
            )
        finally:
            model.load_state_dict(current)
