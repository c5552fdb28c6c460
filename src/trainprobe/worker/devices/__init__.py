"""Real devices and the virtual one, behind one small interface."""
