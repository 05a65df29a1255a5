tool_cppflags = $(AM_CPPFLAGS) -I$(top_srcdir)/tools $(TOOL_CFLAGS)
tool_ldadd = tools/libtools.la lib/libworkload.la lib/libinternal.la $(TOOL_LIBS)

# What the command shares with the benchmark.
noinst_LTLIBRARIES += tools/libtools.la
tools_libtools_la_CPPFLAGS = $(tool_cppflags)
tools_libtools_la_SOURCES = \
	tools/cli/clock.h \
	tools/cli/command.c tools/cli/command.h \
	tools/cli/json.c tools/cli/json.h \
	tools/cli/message.c tools/cli/message.h \
	tools/io/input.c tools/io/input.h \
	tools/io/lines.c tools/io/lines.h \
	tools/io/number.h \
	tools/io/table.c tools/io/table.h \
	tools/replay/allocator.c tools/replay/allocator.h \
	tools/replay/pass.c tools/replay/pass.h \
	tools/replay/replay.c tools/replay/replay.h \
	tools/replay/search.c \
	tools/replay/summary.c tools/replay/summary.h \
	tools/trace/builder.c tools/trace/builder.h \
	tools/trace/index.c tools/trace/index.h \
	tools/trace/rmm.c \
	tools/trace/trace.h

# The library is linked in, so this is a real executable in the build directory too.
bin_PROGRAMS += devpool
devpool_CPPFLAGS = $(tool_cppflags)
devpool_LDADD = $(tool_ldadd) $(JEMALLOC_LIBS)
devpool_SOURCES = \
	tools/commands/commands.h \
	tools/commands/config.c \
	tools/commands/devices.c \
	tools/commands/replay.c \
	tools/main.c
