"""Running graphs. Data takes one path: input, validate, commit, plan, tasks, fold, commit."""
