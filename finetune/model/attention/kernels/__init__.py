"""The Triton kernels behind `fused.fused_attention`. docs/kernel.md explains how they fit together."""
