"""2-D deformable convolution: `fused` samples straight into the products, `columns` stores the samples first."""
