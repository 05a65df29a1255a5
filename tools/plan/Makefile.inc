devpool_SOURCES += tools/commands/plan.c
