"""Reading weights. Each quantized format is one file, named in `linears.FORMATS`."""
