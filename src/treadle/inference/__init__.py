"""Using a trained model: a module for each `Model.task`, whose class `Loaded` serves `sample`, `eval` and `score`."""
