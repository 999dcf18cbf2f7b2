"""Who is to blame for a crash, and what follows from it. Nothing here starts or watches a process.

`blame` reads the evidence and names a request, a kernel, a user's function or nothing. `policy` turns that into a
verdict, counting `strikes` against requests. `crash_log` stores the reports and the quarantines.
"""
