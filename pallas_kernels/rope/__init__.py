"""Rotary position embedding, alone and fused with the QKV split."""
