"""The arithmetic of a decoder, three times: plain torch (`reference`), C (`cpu`) and Triton (`cuda`)."""
