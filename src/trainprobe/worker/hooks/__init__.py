"""The only owner of hooks on modules, backward, optimizers and loaders."""
