# The operator's files.
