tool_cppflags = $(AM_CPPFLAGS) -I$(top_srcdir)/tools -I$(top_builddir) $(TOOL_CFLAGS)
tool_ldadd = tools/libtools.la tools/libworkload.la lib/libchecker.la lib/libinternal.la \
	$(TOOL_LIBS)

# What the command shares with the benchmark.
noinst_LTLIBRARIES += tools/libtools.la
tools_libtools_la_CPPFLAGS = $(tool_cppflags)
tools_libtools_la_SOURCES = \
	tools/cli/command.c tools/cli/command.h \
	tools/cli/grid.c tools/cli/grid.h \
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
	tools/replay/tail.c tools/replay/tail.h \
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
	tools/commands/completion.c \
	tools/commands/config.c \
	tools/commands/devices.c \
	tools/commands/events.c \
	tools/commands/leaks.c \
	tools/commands/limit.c \
	tools/commands/manual.c \
	tools/commands/replay.c \
	tools/commands/report.c \
	tools/commands/sleep.c \
	tools/commands/snapshot.c \
	tools/commands/stats.c \
	tools/commands/top.c \
	tools/commands/trim.c \
	tools/commands/wake.c \
	tools/main.c \
	tools/report/model.c tools/report/model.h \
	tools/report/of_snapshot.c \
	tools/report/of_trace.c \
	tools/service/census.c tools/service/census.h \
	tools/service/events.c tools/service/events.h \
	tools/service/move.c tools/service/move.h \
	tools/service/order.c tools/service/order.h \
	tools/service/prometheus.c tools/service/prometheus.h \
	tools/service/steer.c tools/service/steer.h \
	tools/service/tables.c tools/service/tables.h \
	tools/snapshot/owners.c tools/snapshot/owners.h \
	tools/snapshot/read.c tools/snapshot/read.h \
	tools/snapshot/symbols.c tools/snapshot/symbols.h

# The report's page is compiled in, as a list of bytes.
report_page = tools/report/page.html tools/report/page.js
tools/report/page.inc: $(report_page)
	@$(MKDIR_P) tools/report
	$(AM_V_GEN)sed -e '/^@SCRIPT@$$/{r $(top_srcdir)/tools/report/page.js' -e 'd;}' \
	    $(top_srcdir)/tools/report/page.html | od -An -v -tu1 | sed 's/[0-9][0-9]*/&,/g' >$@
BUILT_SOURCES += tools/report/page.inc

# The command describes itself.
nodist_man1_MANS = devpool.1
bashcompletiondir = $(datadir)/bash-completion/completions
zshcompletiondir = $(datadir)/zsh/site-functions
bashcompletion_DATA = completions/devpool
zshcompletion_DATA = completions/_devpool
devpool.1: devpool$(EXEEXT)
	$(AM_V_GEN)./devpool manual >$@.tmp && mv $@.tmp $@
completions/devpool: devpool$(EXEEXT)
	$(AM_V_GEN)$(MKDIR_P) completions && ./devpool completion bash >$@.tmp && mv $@.tmp $@
completions/_devpool: devpool$(EXEEXT)
	$(AM_V_GEN)$(MKDIR_P) completions && ./devpool completion zsh >$@.tmp && mv $@.tmp $@

EXTRA_DIST += $(report_page)
CLEANFILES += tools/report/page.inc devpool.1 completions/devpool completions/_devpool

include tools/plan/Makefile.inc
include tools/run/Makefile.inc
include tools/workload/Makefile.inc
