# The service: groups, other programs' variables, and what is seen from outside.
lib_libinternal_la_SOURCES += \
	lib/core/foreign.c \
	lib/core/foreign.h \
	lib/core/meeting.c \
	lib/core/meeting.h \
	lib/limit/context.c \
	lib/limit/context.h \
	lib/limit/ledger.c \
	lib/limit/ledger.h \
	lib/limit/limit.h \
	lib/limit/member.c \
	lib/limit/member.h \
	lib/observe/describe.c \
	lib/observe/describe.h \
	lib/observe/frames.c \
	lib/observe/frames.h \
	lib/observe/orders.c \
	lib/observe/orders.h \
	lib/observe/output.c \
	lib/observe/output.h \
	lib/observe/publish.c \
	lib/observe/publish.h \
	lib/observe/site.c \
	lib/observe/site.h \
	lib/observe/snapshot.c \
	lib/observe/snapshot.h \
	lib/observe/subject.c \
	lib/observe/subject.h \
	lib/observe/trace.c \
	lib/observe/trace.h \
	lib/observe/transfers.c \
	lib/observe/transfers.h \
	lib/pool/guard.c \
	lib/pool/guard.h \
	lib/pool/observed.c \
	lib/pool/observed.h \
	lib/pool/shadow.h

pkginclude_HEADERS += include/devpool/debug.h include/devpool/observe.h
