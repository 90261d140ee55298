"""All that a run does beside its steps, as detectron2's hooks."""
