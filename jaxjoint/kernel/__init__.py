"""The four factors of the joint density, as pure JAX functions of padded arrays."""
