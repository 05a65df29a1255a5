tools_libtools_la_SOURCES += \
	tools/plan/csv.c tools/plan/csv.h \
	tools/plan/file.c tools/plan/file.h

devpool_SOURCES += \
	tools/commands/plan.c \
	tools/report/of_plan.c tools/report/of_plan.h \
	tools/report/write.c tools/report/write.h
tools/report/devpool-write.$(OBJEXT): tools/report/page.inc

noinst_PROGRAMS += bench/planning
bench_planning_CPPFLAGS = $(tool_cppflags)
bench_planning_LDADD = $(tool_ldadd)

include tools/view/Makefile.inc
