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
	lib/observe/transfers.c \
	lib/observe/transfers.h
