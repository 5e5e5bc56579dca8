"""Checks, warnings, files and markup, which know nothing of measures."""
