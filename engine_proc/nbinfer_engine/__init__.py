"""The disposable engine process: scheduler, paged cache, model and sampler."""
