devpool_SOURCES += tools/commands/run.c
