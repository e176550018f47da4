"""A job's files on the submit host: its input, its result, its streams and its logs."""
