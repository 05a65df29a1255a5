noinst_PROGRAMS += examples/custom_context examples/quickstart
examples_custom_context_LDADD = libdevpool.la
examples_quickstart_LDADD = libdevpool.la
