"""A file for each `model_type`, whose `describe` turns the values of config.json into a `ModelSpec`.

A key that the config leaves out has the default of the model's config class in transformers. `describe` raises
`NotNative` for an option that the layers lack, and `ValueError` for nonsense.
"""
