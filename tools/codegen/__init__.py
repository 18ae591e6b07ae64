"""Generators of checked-in files.

Each module defines `render_files()`, which returns the text of each file by repository path.
"""
