"""The plotting functions that `jaxjoint.plot` exports."""
