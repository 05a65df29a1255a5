pkginclude_HEADERS += include/devpool/plan.h

lib_libinternal_la_SOURCES += \
	lib/plan/check.c \
	lib/plan/conflict.c \
	lib/plan/first_fit.c \
	lib/plan/heuristic.c \
	lib/plan/heuristic.h \
	lib/plan/learn.c \
	lib/plan/nogoods.c \
	lib/plan/nogoods.h \
	lib/plan/problem.c \
	lib/plan/problem.h \
	lib/plan/search.c \
	lib/plan/search.h \
	lib/plan/skyline.c \
	lib/plan/solve.c \
	lib/plan/sort.c \
	lib/plan/sort.h
