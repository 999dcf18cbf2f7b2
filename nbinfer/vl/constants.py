"""As in lmdeploy."""

IMAGE_TOKEN = "<IMAGE_TOKEN>"  # marks an image's place in a text
