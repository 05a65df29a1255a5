pkginclude_HEADERS += include/devpool/runner.h

lib_libinternal_la_SOURCES += \
	lib/plan/runner/debug.c \
	lib/plan/runner/dump.c \
	lib/plan/runner/graph.c \
	lib/plan/runner/graph.h \
	lib/plan/runner/infer.c \
	lib/plan/runner/layout.c \
	lib/plan/runner/memory.c \
	lib/plan/runner/order.c \
	lib/plan/runner/run.c \
	lib/plan/runner/runner.c \
	lib/plan/runner/runner.h \
	lib/plan/runner/setup.c \
	lib/plan/runner/setup.h \
	lib/plan/runner/shape.c \
	lib/plan/runner/timers.c
