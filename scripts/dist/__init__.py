"""Packs a static trainit binary for release."""
