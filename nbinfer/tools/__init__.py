"""Jobs that examine a model, a machine or a crash: check, compare, bench, doctor, replay and bisect."""
