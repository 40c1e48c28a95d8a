"""Rotary position embedding: its table, and the ops that apply it."""
