pkginclude_HEADERS += include/devpool/plan.h

lib_libinternal_la_SOURCES += \
	lib/plan/check.c \
	lib/plan/solve.c
