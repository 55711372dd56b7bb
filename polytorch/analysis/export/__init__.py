"""A model in forms that need no polytorch: source code, LaTeX and NumPy's polynomial."""
