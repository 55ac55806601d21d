"""Pure data: what is to be computed, validated once, with no memory and no kernels."""
