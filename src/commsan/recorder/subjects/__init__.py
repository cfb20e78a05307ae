"""Names the module or the parameter that an operation serves."""
