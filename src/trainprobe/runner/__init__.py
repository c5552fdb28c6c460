"""The supervisor's side of a trial: starting workers, watching them and cleaning up."""
