"""overloop's offline work on transcripts and cases: `scan`, `eval`, `plot`, and showing incidents.

    transcript or case -> the events that the agent would have sent -> overloop's guards -> findings

The guards are the hook's own. Only the world is different: time, files and tokens come from the record, and nothing
is written. The hook never imports this package.
"""
