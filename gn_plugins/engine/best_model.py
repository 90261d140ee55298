"""model_best.pth, which only a model that scores higher on the same data replaces."""

import logging
from collections.abc import Callable
from copy import deepcopy

from detectron2.config import CfgNode
from torch import nn

from ..data.dataset import Dataset
from ..errors import DamagedFile
from ..tasks import Results, task_of
from .checkpoint import Checkpoint, StateDict
from .distributed import Comm
from .inference import evaluate_model
from .run_folder import RunFolder

logger = logging.getLogger(__name__)


class BestModel:
    def __init__(
        self, cfg: CfgNode, folder: RunFolder, comm: Comm, validation: list[Dataset]
    ) -> None:
        self.cfg, self.folder, self.comm, self.validation = cfg, folder, comm, validation
        self.score: float | None = None

    def exists(self) -> bool:
        return self.comm.run_on_main(self.folder.best.exists)

    def offer(self, model: nn.Module, results: Results, weights: Callable[[], Checkpoint]) -> None:
        if self.score is None and self.exists():
            self.score = self._score_saved(model)
        score = task_of(self.cfg).headline(results)
        if score is not None and (self.score is None or score > self.score):
            self.score = score
            self.comm.run_on_main(lambda: self.folder.save(self.folder.best, weights()))

    def hand_back(self, model: nn.Module, results: Results) -> bool:
        """Puts the best weights into ``model`` and model_final.pth, if they beat the last ones."""
        last = task_of(self.cfg).headline(results)
        if self.score is None or last is None or self.score <= last:
            return False

        def exchange() -> StateDict:
            final = Checkpoint.load(self.folder.final)
            assert final.trainer is not None
            # A longer run goes on from the last weights.
            final.trainer.last_model = final.trainer.last_model or final.model
            final.model = Checkpoint.load(self.folder.best).model
            self.folder.save(self.folder.final, final)
            return final.model

        model.load_state_dict(self.comm.run_on_main(exchange))
        logger.info(
            f"An earlier step scored {self.score:.1f} and the last {last:.1f}, so the earlier model is kept."
        )
        return True

    def _score_saved(self, model: nn.Module) -> float | None:
        """After a resume it is scored again, since the data or the test settings may have changed."""
        try:
            saved = self.comm.run_on_main(lambda: Checkpoint.load(self.folder.best).model)
        except DamagedFile:
            logger.warning(f"{self.folder.best.name} is damaged, so it is replaced.")
            return None
        current = deepcopy(model.state_dict())
        try:
            model.load_state_dict(saved)
            return task_of(self.cfg).headline(
                evaluate_model(self.cfg, model, self.validation, self.comm)[0].results
            )
        finally:
            model.load_state_dict(current)
