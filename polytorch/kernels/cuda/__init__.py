"""The Triton back end. Importing this package is free; `launch` loads Triton."""
