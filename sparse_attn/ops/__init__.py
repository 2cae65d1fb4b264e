"""The operator, and the fused stack and row-wise layers. Of these modules only `rowwise` is public."""
