"""Running a target inside this process, as Python or Jupyter would run it."""
