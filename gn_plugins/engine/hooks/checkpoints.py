"""Writes a run's periodic checkpoints and its final model."""

from detectron2.engine import HookBase

from ..batch_statistics import has_precise_bn


class Checkpoints(HookBase):
    def after_step(self) -> None:
        trainer = self.trainer
        # Only a checkpoint knows how much time a run has.
        has_begun_timed = trainer.job.pace and trainer.steps_done == 1
        is_due = has_begun_timed or trainer.at_end_of(trainer.cfg.SOLVER.CHECKPOINT_PERIOD)
        if not trainer.finished and (is_due or trainer.checkpointer.is_behind_hooks()):
            trainer.checkpointer.save_step()


class FinalModel(HookBase):
    """Writes model_final.pth, so that the hooks after it find that file in ``after_train``."""

    def after_train(self) -> None:
        trainer = self.trainer
        final = trainer.folder.final
        if not trainer.has_ended:
            return
        if trainer.start_iter == trainer.max_iter and trainer.comm.run_on_main(final.exists):
            return
        if has_precise_bn(trainer.cfg, trainer.model):
            trainer.checkpointer.save_step()
        trainer.validation.update_bn_statistics()
        trainer.checkpointer.save_step(final)
