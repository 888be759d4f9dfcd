"""From a definition to a shared library. Importing this package does not import TVM; building something does."""
